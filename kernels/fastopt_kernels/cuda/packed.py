"""A packed triangle, in square tiles. A tile gives sums along its rows and down its columns."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import keep_sum, new_partials, sum_of
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    blocks_for,
    cuda,
    device_function,
    float64_kernel,
    grid_size,
    kernel,
    launch,
    streaming,
    thread_index,
)
from fastopt_kernels.formulas.bfgs import updated_entry
from fastopt_kernels.interface import packed
from fastopt_kernels.interface.packed import Triangle

_TILE = 64
_PADDED = _TILE + 1  # So that a column of a tile lies in many banks of shared memory.
_ROWS_AT_ONCE = BLOCK // _TILE
_row_start = device_function(packed.row_start)
_updated_entry = device_function(updated_entry)


def packed_pass(H: Triangle, factors: Array, V: Array) -> Array:
    xp, n = device_module(), H.diagonal.size
    tiles = -(-n // _TILE)
    partials, products = xp.empty((len(V), tiles, n)), xp.empty(V.shape)
    launch(_sweep, packed.row_start(tiles + 1), H.lower, factors, V, partials)
    launch(_gather, -(-V.size // BLOCK), H.diagonal, V, partials, products)
    return products


def updated_product(diagonal: Array, factors: Array, v: Array, Hv: Array, out: Array) -> None:
    partials = new_partials(v.size, 2)
    launch(_project, partials.shape[1], factors, v, partials)
    launch(_revise, partials.shape[1], diagonal, factors, v, Hv, partials, out)


def unpack_rows(H: Triangle, first_row: int, out: Array) -> None:
    launch(_unpack, blocks_for(out.size, BLOCK), *H, first_row, out)


@streaming
@float64_kernel
def _sweep(lower: Array, factors: Array, V: Array, partials: Array) -> None:
    """A block to a tile. `partials[k, t]` gets what the t-th tile of each row adds to product k."""
    tile = cuda.shared.array((_TILE, _PADDED), np.float64)
    n, block = V.shape[1], np.int64(cuda.blockIdx.x)
    down = int((math.sqrt(8.0 * block + 1) - 1) / 2)
    across = block - _row_start(down + 1)
    top, left = down * _TILE, across * _TILE
    lane, group = cuda.threadIdx.x % _TILE, cuda.threadIdx.x // _TILE

    j = left + lane
    for r0 in range(4 * group, _TILE, 4 * _ROWS_AT_ONCE):
        i = top + r0
        a, b = _entry(lower, n, i, j), _entry(lower, n, i + 1, j)
        c, d = _entry(lower, n, i + 2, j), _entry(lower, n, i + 3, j)
        tile[r0, lane] = _update(lower, factors, n, i, j, a)
        tile[r0 + 1, lane] = _update(lower, factors, n, i + 1, j, b)
        tile[r0 + 2, lane] = _update(lower, factors, n, i + 2, j, c)
        tile[r0 + 3, lane] = _update(lower, factors, n, i + 3, j, d)
    cuda.syncthreads()

    # Half of the groups sum along rows, and half down columns. On the diagonal, the first do both.
    by_rows, by_columns = group % 2 == 0, (group % 2 == 1) != (down == across)
    own, slot = (top + lane, across) if by_rows else (j, down)
    if own < n and (by_rows or by_columns):
        for k in range(group // 2, len(V), _ROWS_AT_ONCE // 2):
            total = 0.0
            if by_rows:
                for other in range(min(_TILE, n - left)):
                    total += tile[lane, other] * V[k, left + other]
            if by_columns:
                for other in range(min(_TILE, n - top)):
                    total += tile[other, lane] * V[k, top + other]
            partials[k, slot, own] = total


@device_function
def _entry(lower: Array, n: int, i: int, j: int) -> float:
    """An entry below the diagonal, or else zero."""
    return np.float64(lower[_row_start(i) + j]) if j < i < n else 0.0


@device_function
def _update(lower: Array, factors: Array, n: int, i: int, j: int, entry: float) -> float:
    """Store the new entry, if there is one, and return it as it was rounded."""
    if not (len(factors) and j < i < n):
        return entry
    new = lower.dtype.type(entry + (factors[0, i] * factors[1, j] + factors[1, i] * factors[0, j]))
    lower[_row_start(i) + j] = new
    return np.float64(new)


@float64_kernel
def _gather(diagonal: Array, V: Array, partials: Array, products: Array) -> None:
    k, i = thread_index() // diagonal.size, thread_index() % diagonal.size
    if k < len(V):
        total = np.float64(diagonal[i]) * V[k, i]
        for slot in range(partials.shape[1]):
            total += partials[k, slot, i]
        products[k, i] = total


@float64_kernel
def _project(factors: Array, v: Array, partials: Array) -> None:
    sv = wv = 0.0
    for i in range(thread_index(), v.size, grid_size()):
        sv += factors[0, i] * np.float64(v[i])
        wv += factors[1, i] * np.float64(v[i])
    keep_sum(partials, 0, sv)
    keep_sum(partials, 1, wv)


@float64_kernel
def _revise(
    diagonal: Array, factors: Array, v: Array, Hv: Array, partials: Array, out: Array
) -> None:
    sv, wv = sum_of(partials[0]), sum_of(partials[1])
    for i in range(thread_index(), v.size, grid_size()):
        s, w, new = np.float64(factors[0, i]), np.float64(factors[1, i]), np.float64(factors[2, i])
        out[i] = _updated_entry(Hv[i], v[i], s, w, new - diagonal[i], sv, wv)


@kernel
def _unpack(lower: Array, diagonal: Array, first_row: int, out: Array) -> None:
    for at in range(thread_index(), out.size, grid_size()):
        row, j = at // diagonal.size, at % diagonal.size
        i = first_row + row
        out[row, j] = diagonal[i] if i == j else lower[_row_start(max(i, j)) + min(i, j)]
