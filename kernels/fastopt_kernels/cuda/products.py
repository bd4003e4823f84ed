"""Products of a matrix with float64 vectors, and a linear model's gradient.

Products of a dense float64 matrix go to cuBLAS, which has no product of float32 with float64.
"""

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.groups import team_run, teams_for
from fastopt_kernels.cuda.reduction import MOST_PARTIALS, group_sum
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    blocks_for,
    cuda,
    device_function,
    float64_kernel,
    grid_size,
    launch,
    streaming,
    thread_index,
)
from fastopt_kernels.formulas import products as formulas
from fastopt_kernels.interface.products import SparseRows

_FEWEST_ROWS_IN_A_BAND = 32
_slope = device_function(formulas.slope)


def dense_product(matrix: Array, x: Array) -> Array:
    if matrix.itemsize == 8:
        return matrix @ x
    out = device_module().empty(len(matrix), np.float64)
    blocks, width = teams_for(len(matrix), matrix.size, x.size)
    launch(_dense_rows, blocks, matrix, x, width, out)
    return out


def dense_adjoint(matrix: Array, y: Array) -> Array:
    if matrix.itemsize == 8:
        return y @ matrix
    sums = device_module().empty((_band_count(matrix), matrix.shape[1]), np.float64)
    launch(_dense_columns, -(-sums.size // BLOCK), matrix, y, sums)
    return sums.sum(axis=0)


def dense_sums(matrix: Array, by_column: bool) -> Array:
    xp, (n, p) = device_module(), matrix.shape
    if by_column:
        bands = _band_count(matrix)
        sums = xp.empty((bands, 2, p), np.float64)
        launch(_column_sums, -(-bands * p // BLOCK), matrix, sums)
        return sums.sum(axis=0)
    sums = xp.empty((2, n), np.float64)
    blocks, width = teams_for(n, matrix.size, p)
    launch(_row_sums, blocks, matrix, width, sums)
    return sums


def sparse_product(matrix: SparseRows, x: Array) -> Array:
    values, columns, rows = matrix
    out = device_module().empty(rows.count, np.float64)
    blocks, width = teams_for(rows.count, rows.elements, rows.longest)
    launch(_sparse_rows, blocks, values, columns, rows.starts, x, width, out)
    return out


def loss_slope(z: Array, b: Array, logistic: bool) -> Array:
    out = device_module().empty(z.size, np.float64)
    launch(_slopes, blocks_for(z.size), z, b, logistic, out)
    return out


def dense_gradient(matrix: Array, x: Array, b: Array, logistic: bool) -> tuple[Array, Array]:
    z = dense_product(matrix, x)
    return z, dense_adjoint(matrix, loss_slope(z, b, logistic))


def _band_count(matrix: Array) -> int:
    """A thread for each column would leave the card idle, so rows are dealt into bands too."""
    n, p = matrix.shape
    return int(max(1, min(n // _FEWEST_ROWS_IN_A_BAND, MOST_PARTIALS * BLOCK // max(p, 1))))


@streaming
@float64_kernel
def _dense_rows(matrix: Array, x: Array, width: int, out: Array) -> None:
    row, lane = thread_index() // width, cuda.threadIdx.x & (width - 1)
    own = 0.0
    if row < out.size:
        for j in range(lane, x.size, width):
            own += matrix[row, j] * x[j]
    total = group_sum(own, width)
    if row < out.size and lane == 0:
        out[row] = total


@streaming
@float64_kernel
def _dense_columns(matrix: Array, y: Array, sums: Array) -> None:
    bands, p = sums.shape
    band, column = thread_index() // p, thread_index() % p
    if band < bands:
        total = 0.0
        for i in range(band, y.size, bands):
            total += matrix[i, column] * y[i]
        sums[band, column] = total


@streaming
@float64_kernel
def _row_sums(matrix: Array, width: int, sums: Array) -> None:
    n, p = matrix.shape
    row, lane = thread_index() // width, cuda.threadIdx.x & (width - 1)
    plain = squares = 0.0
    if row < n:
        for j in range(lane, p, width):
            value = np.float64(matrix[row, j])
            plain += value
            squares += value * value
    plain, squares = group_sum(plain, width), group_sum(squares, width)
    if row < n and lane == 0:
        sums[0, row], sums[1, row] = plain, squares


@streaming
@float64_kernel
def _column_sums(matrix: Array, sums: Array) -> None:
    bands, _, p = sums.shape
    band, column = thread_index() // p, thread_index() % p
    if band < bands:
        plain = squares = 0.0
        for i in range(band, len(matrix), bands):
            value = np.float64(matrix[i, column])
            plain += value
            squares += value * value
        sums[band, 0, column], sums[band, 1, column] = plain, squares


@streaming
@float64_kernel
def _sparse_rows(
    values: Array, columns: Array, starts: Array, x: Array, width: int, out: Array
) -> None:
    row, first, end = team_run(starts, width)
    own = 0.0
    for k in range(first, end, width):
        own += values[k] * x[columns[k]]
    total = group_sum(own, width)
    if row < out.size and cuda.threadIdx.x & (width - 1) == 0:
        out[row] = total


@streaming
@float64_kernel
def _slopes(z: Array, b: Array, logistic: bool, out: Array) -> None:
    for i in range(thread_index(), z.size, grid_size()):
        out[i] = _slope(z[i], b[i], logistic)
