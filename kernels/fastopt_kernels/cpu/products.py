"""Products of a matrix with float64 vectors, and a linear model's gradient.

These are bound by the speed of reading the matrix. The gradient therefore reads it once, not
twice: a few rows are multiplied by x, and then added into the result while they are in the cache.
"""

import numpy as np
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array, ieee_silently
from fastopt_kernels.cpu import sums as cpu_sums
from fastopt_kernels.cpu.runtime import kernel, share, summing_kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.formulas.products import slope
from fastopt_kernels.interface.products import SparseRows

# What a sweep over the rows does. One kernel serves all four, so that there is one to compile.
_PRODUCT, _ADJOINT, _QUADRATIC, _LOGISTIC = range(4)

# Rows are summed in bands, whose number depends on the shape alone, and never on the threads.
_FEWEST_ROWS_IN_A_BAND = 24
_FEWEST_ELEMENTS_IN_A_BAND = 1 << 17
_MOST_BANDS = 64
_LONGEST_CACHED_ROW = 1 << 20  # bytes
_SPARSE_THREADED_FROM = 1 << 15
_UNUSED = np.empty(0)


register_jitable(slope)


@ieee_silently
def dense_product(matrix: Array, x: Array) -> Array:
    return matrix @ x if matrix.itemsize == 8 else _sweep(matrix, x, _UNUSED, _PRODUCT)[0]


@ieee_silently
def dense_adjoint(matrix: Array, y: Array) -> Array:
    return y @ matrix if matrix.itemsize == 8 else _sweep(matrix, _UNUSED, y, _ADJOINT)[1]


def dense_gradient(matrix: Array, x: Array, b: Array, logistic: bool) -> tuple[Array, Array]:
    if x.size * matrix.itemsize <= _LONGEST_CACHED_ROW:
        return _sweep(matrix, x, b, _LOGISTIC if logistic else _QUADRATIC)
    z = dense_product(matrix, x)
    return z, dense_adjoint(matrix, loss_slope(z, b, logistic))


@ieee_silently
def dense_sums(matrix: Array, by_column: bool) -> Array:
    n, p = matrix.shape
    bands = _band_count(n, p)
    sums = np.zeros((bands, 2, p) if by_column else (1, 2, n))
    _sum_all(matrix, by_column, bands, sums, thread_count(bands - 1, 1))
    return sums.sum(axis=0)


def sparse_product(matrix: SparseRows, x: Array) -> Array:
    values, columns, rows = matrix
    out = np.empty(rows.count)
    threads = thread_count(values.size, _SPARSE_THREADED_FROM)
    _sparse_product(values, columns, rows.starts, x, out, threads)
    return out


def loss_slope(z: Array, b: Array, logistic: bool) -> Array:
    out = np.empty(z.size)
    _slopes(z, b, logistic, out)
    return out


@ieee_silently
def _sweep(matrix: Array, x: Array, b: Array, task: int) -> tuple[Array, Array]:
    n, p = matrix.shape
    bands = _band_count(n, p)
    z, sums = np.empty(n), np.empty((bands, 0 if task == _PRODUCT else p))
    _sweep_all(matrix, x, b, task, z, sums, thread_count(bands - 1, 1))
    return z, sums.sum(axis=0)


def _band_count(n: int, p: int) -> int:
    most = min(_MOST_BANDS, n // _FEWEST_ROWS_IN_A_BAND, n * p // _FEWEST_ELEMENTS_IN_A_BAND)
    return 1 << (max(1, most).bit_length() - 1)  # A power of two divides evenly among threads.


@kernel
def _sum_all(matrix: Array, by_column: bool, bands: int, sums: Array, threads: int) -> None:
    parallel_for(threads, bands, _sum_bands, (matrix, by_column, bands, sums))


@kernel
def _sum_bands(
    matrix: Array, by_column: bool, bands: int, sums: Array, first: int, end: int
) -> None:
    for band in range(first, end):
        start, stop = share(len(matrix), band, bands)
        for i in range(start, stop):
            row = matrix[i]
            if by_column:
                plain, squares = sums[band, 0], sums[band, 1]
                for j in range(row.size):
                    value = np.float64(row[j])
                    plain[j] += value
                    squares[j] += value * value
            else:
                sums[0, 0, i], sums[0, 1, i] = cpu_sums.total(row), cpu_sums.sum_of_squares(row)


@kernel
def _sweep_all(
    matrix: Array, x: Array, b: Array, task: int, z: Array, sums: Array, threads: int
) -> None:
    parallel_for(threads, len(sums), _sweep_bands, (matrix, x, b, task, z, sums))


@kernel
def _sweep_bands(
    matrix: Array, x: Array, b: Array, task: int, z: Array, sums: Array, first: int, end: int
) -> None:
    weights = np.empty(4)
    for band in range(first, end):
        start, stop = share(len(matrix), band, len(sums))
        total = sums[band]
        for j in range(total.size):
            total[j] = 0.0
        for i in range(start, stop, 4):
            # A short last set repeats its last row, with no weight.
            last = stop - 1
            rows = (
                matrix[i],
                matrix[min(i + 1, last)],
                matrix[min(i + 2, last)],
                matrix[min(i + 3, last)],
            )
            products = _four_products(rows, x)
            for k in range(4):
                weights[k] = 0.0
                if i + k < stop:
                    z[i + k] = products[k]
                    if task == _ADJOINT:
                        weights[k] = b[i + k]
                    elif task != _PRODUCT:
                        weights[k] = slope(products[k], b[i + k], task == _LOGISTIC)
            _add_four_rows(rows, weights, total)


@summing_kernel
def _four_products(rows: tuple[Array, ...], x: Array) -> tuple[float, ...]:
    row0, row1, row2, row3 = rows
    sum0 = sum1 = sum2 = sum3 = 0.0
    for j in range(x.size):
        sum0 += row0[j] * x[j]
        sum1 += row1[j] * x[j]
        sum2 += row2[j] * x[j]
        sum3 += row3[j] * x[j]
    return sum0, sum1, sum2, sum3


@kernel
def _add_four_rows(rows: tuple[Array, ...], weights: Array, total: Array) -> None:
    row0, row1, row2, row3 = rows
    w0, w1, w2, w3 = weights[0], weights[1], weights[2], weights[3]
    for j in range(total.size):
        total[j] += (w0 * row0[j] + w1 * row1[j]) + (w2 * row2[j] + w3 * row3[j])


@kernel
def _sparse_product(
    values: Array, columns: Array, starts: Array, x: Array, out: Array, threads: int
) -> None:
    parallel_for(threads, out.size, _sparse, (values, columns, starts, x, out))


@kernel
def _sparse(
    values: Array, columns: Array, starts: Array, x: Array, out: Array, first: int, end: int
) -> None:
    for row in range(first, end):
        total = 0.0
        # Unsigned indices spare Numba its test for negative ones.
        for k in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            total += values[k] * x[np.uint64(columns[k])]
        out[row] = total


@kernel
def _slopes(z: Array, b: Array, logistic: bool, out: Array) -> None:
    for i in range(z.size):
        out[i] = slope(z[i], b[i], logistic)
