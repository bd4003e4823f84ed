"""Reductions and scaling over many tensors at once.

The tensors are laid end to end and cut into blocks of a fixed size, whatever the thread count.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numba import carray

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.pointers import piece, pointer, tensor_at
from fastopt_kernels.cpu.runtime import kernel, summing_kernel
from fastopt_kernels.cpu.sums import euclidean_norm, norm_from_squares, sum_of_squares, total
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.dtypes import DType, arithmetic_dtype, tag_of
from fastopt_kernels.formulas.storage import nearest, widened
from fastopt_kernels.interface.first_order import split_scale
from fastopt_kernels.table import address_table, dtype_of

_BLOCK = 1 << 14
_THREADED_FROM = 1 << 17


def global_norm(arrays: Sequence[Array]) -> Array:
    return _reduce(address_table(arrays), dtype_of(arrays), sums=1)[0, ...]


def measure(grads: Sequence[Array], averages: Sequence[Array]) -> Array:
    return _reduce(address_table(grads, averages), dtype_of(grads), sums=4)


def scale(arrays: Sequence[Array], factor: float) -> None:
    table, dtype = address_table(arrays), dtype_of(arrays)
    first, second = np.array(split_scale(factor), arithmetic_dtype(dtype))
    _scale_all(table, tag_of(dtype), first, second, thread_count(int(table[0, -1]), _THREADED_FROM))


def _reduce(table: Array, dtype: DType, sums: int) -> Array:
    size = int(table[0, -1])
    results, partials = np.empty(sums), np.zeros((sums, -(-size // _BLOCK)))
    _reduce_all(table, tag_of(dtype), partials, results, thread_count(size, _THREADED_FROM))
    return results


@kernel
def _elements(table: Array, role: int, tensor: int, start: int, stop: int, like: float) -> Array:
    """The part of one tensor's array that falls in a range of the long array."""
    first, end = piece(table, tensor, start, stop)
    return carray(pointer(table[1 + role, tensor], like), end)[first:]


@kernel
def _reduce_all(table: Array, like: float, partials: Array, results: Array, threads: int) -> None:
    parallel_for(threads, partials.shape[1], _reduce_blocks, (table, like, partials))
    results[0] = euclidean_norm(partials[0])
    for row in range(1, results.size):
        results[row] = total(partials[row])


@kernel
def _reduce_blocks(table: Array, like: float, partials: Array, first: int, end: int) -> None:
    for block in range(first, end):
        start, stop = block * _BLOCK, min((block + 1) * _BLOCK, table[0, -1])
        for tensor in range(tensor_at(table, start), tensor_at(table, stop - 1) + 1):
            grad = _elements(table, 0, tensor, start, stop, like)
            if len(partials) == 1:
                norm = norm_from_squares(sum_of_squares(grad), grad)
            else:
                sums = _measure(grad, _elements(table, 1, tensor, start, stop, like))
                norm = norm_from_squares(sums[0], grad)
                for row in range(1, 4):
                    partials[row, block] += sums[row]
            # `hypot` would let an infinity hide a NaN.
            so_far = partials[0, block]
            partials[0, block] = math.nan if math.isnan(so_far + norm) else math.hypot(so_far, norm)


@summing_kernel
def _measure(grad: Array, average: Array) -> tuple[float, float, float, float]:
    squares = products = average_squares = nonzeros = 0.0
    for i in range(grad.size):
        g, b = np.float64(grad[i]), np.float64(average[i])
        squares += g * g
        products += g * b
        average_squares += b * b
        nonzeros += 1.0 if g != 0 else 0.0
    return squares, products, average_squares, nonzeros


@kernel
def _scale_all(table: Array, like: float, first: float, second: float, threads: int) -> None:
    parallel_for(threads, table[0, -1], _scale, (table, like, first, second))


@kernel
def _scale(table: Array, like: float, first: float, second: float, start: int, stop: int) -> None:
    for tensor in range(tensor_at(table, start), tensor_at(table, stop - 1) + 1):
        values = _elements(table, 0, tensor, start, stop, like)
        for i in range(values.size):
            values[i] = nearest(widened(values[i]) * first * second, like)
