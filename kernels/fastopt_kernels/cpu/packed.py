"""A packed triangle. An entry is fetched once, for its update, its row's sum and its column's.

The rows are cut into bands of equal area, each with column sums of its own. Their number depends on
n alone, so that products have the same bits for any number of threads.
"""

from __future__ import annotations

import math

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.packed_rows import multiply_four, update_and_multiply_four
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.simd import WIDTH
from fastopt_kernels.cpu.sums import dot
from fastopt_kernels.cpu.threads import parallel_for, parallel_for_backwards, thread_count
from fastopt_kernels.formulas.bfgs import updated_entry
from fastopt_kernels.interface.packed import Triangle, row_start

_THREADED_FROM = 3 << 15
# A smaller triangle stays in the cache anyway, and one order keeps each band with one core.
_BACKWARDS_FROM = 1 << 24
_ROWS_PER_BAND, _MOST_BANDS = 128, 64
_COLUMNS = 512  # Of four rows, so many stay in the first-level cache from one vector to the next.
_CORNER = WIDTH + 2  # The most entries of a row that are left. Told so, LLVM unrolls their loops.
_UNPACKED_ROWS = 16

register_jitable(row_start)
register_jitable(updated_entry)


def packed_pass(H: Triangle, factors: Array, V: Array) -> Array:
    products = np.empty(V.shape)
    _pass(*H, factors, V, products, thread_count(H.lower.size, _THREADED_FROM))
    return products


def unpack_rows(H: Triangle, first_row: int, out: Array) -> None:
    _unpack(*H, first_row, out, thread_count(out.size, _THREADED_FROM))


@kernel
def updated_product(diagonal: Array, factors: Array, v: Array, Hv: Array, out: Array) -> None:
    sv, wv = dot(factors[0], v), dot(factors[1], v)
    for i in range(v.size):
        s, w, new = np.float64(factors[0, i]), np.float64(factors[1, i]), np.float64(factors[2, i])
        out[i] = updated_entry(Hv[i], v[i], s, w, new - diagonal[i], sv, wv)


@kernel
def _pass(
    lower: Array, diagonal: Array, factors: Array, V: Array, products: Array, threads: int
) -> None:
    n = diagonal.size
    bands = min(2 * (n // (2 * _ROWS_PER_BAND)) or 1, _MOST_BANDS)
    wide, partials = np.empty(V.shape), np.empty((bands, len(V), n))
    for k in range(len(V)):
        for i in range(n):
            wide[k, i] = V[k, i]
            products[k, i] = diagonal[i] * wide[k, i]
    # A pass with an update tends to follow one without, whose last bands are still in the cache.
    if len(factors) and lower.nbytes > _BACKWARDS_FROM:
        parallel_for_backwards(threads, bands, _sweep, (lower, factors, wide, partials))
    else:
        parallel_for(threads, bands, _sweep, (lower, factors, wide, partials))
    factors[:2] = 0
    for band in range(bands):
        for k in range(len(V)):
            for i in range(uint64(_band_start(n, band + 1, bands))):
                products[k, i] += partials[band, k, i]


@kernel
def _band_start(n: int, band: int, bands: int) -> int:
    """Rows go in fours. Any left over are the first ones, which are the shortest."""
    return n - 4 * int(n * (1 - math.sqrt(band / bands)) / 4) if band else 0


@kernel
def _sweep(
    lower: Array, factors: Array, V: Array, partials: Array, first_band: int, end_band: int
) -> None:
    bands, vectors, n = partials.shape
    for band in range(first_band, end_band):
        row, end_row = _band_start(n, band, bands), _band_start(n, band + 1, bands)
        sums = partials[band]
        for k in range(vectors):
            for i in range(uint64(end_row)):
                sums[k, i] = 0.0
        while row < end_row:
            edge = row - row % WIDTH
            for start in range(0, edge, _COLUMNS):
                stop = min(start + _COLUMNS, edge)
                for k in range(vectors):
                    if k == 0 and len(factors):
                        update_and_multiply_four(lower, factors, V[k], sums[k], row, start, stop)
                    else:
                        multiply_four(lower, factors, V[k], sums[k], row, start, stop)
            height = (end_row - row) % 4 or 4
            # The few entries from the column `edge` to the diagonal.
            for i in range(uint64(row), uint64(row + height)):
                first = uint64(row_start(np.int64(i)))
                if len(factors):
                    s_i, w_i = factors[0, i], factors[1, i]
                    for j in range(uint64(edge), min(i, uint64(edge + _CORNER))):
                        lower[first + j] += s_i * factors[1, j] + w_i * factors[0, j]
                for k in range(uint64(vectors)):
                    total, v_i = sums[k, i], V[k, i]
                    for j in range(uint64(edge), min(i, uint64(edge + _CORNER))):
                        total += lower[first + j] * V[k, j]
                        sums[k, j] += lower[first + j] * v_i
                    sums[k, i] = total
            row += height


@kernel
def _unpack(lower: Array, diagonal: Array, first_row: int, out: Array, threads: int) -> None:
    groups = -(-len(out) // _UNPACKED_ROWS)
    parallel_for(threads, groups, _unpack_groups, (lower, diagonal, first_row, out))


@kernel
def _unpack_groups(
    lower: Array, diagonal: Array, first_row: int, out: Array, first_group: int, end_group: int
) -> None:
    """A group's columns right of the diagonal are read as short runs of the later rows."""
    for group in range(first_group, end_group):
        first = first_row + group * _UNPACKED_ROWS
        end = min(first + _UNPACKED_ROWS, first_row + len(out))
        for i in range(first, end):
            row, start = out[i - first_row], uint64(row_start(i))
            for j in range(uint64(i)):
                row[j] = lower[start + j]
            row[i] = diagonal[i]
        for j in range(first + 1, diagonal.size):
            for i in range(first, min(end, j)):
                out[uint64(i - first_row), uint64(j)] = lower[uint64(row_start(j) + i)]
