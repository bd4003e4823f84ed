"""Running moments of a stream of gradient samples.

One launch walks down the columns, and a second along the rows. Only the tiles' partial sums go to
the host.
"""

import math

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import block_sum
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
from fastopt_kernels.formulas.moments import power_sums, tiles_of
from fastopt_kernels.interface.moments import COLUMN_SUMS

_TILE = 16 * BLOCK
_power_sums = device_function(power_sums)


def accumulate(
    rows: Array,
    first: int,
    count: int,
    table: Array,
    changes: Array,
    target: Array,
    edges: tuple[int, ...],
) -> Array:
    xp, tiles, (k, n), new = device_module(), tiles_of(edges, _TILE), rows.shape, rows[first:]
    partials, bounds = xp.empty(tiles.partials_shape(k), np.float64), xp.asarray(tiles.edges)
    flat, columns = new.reshape(-1), blocks_for(n, BLOCK)
    if count == 0:
        launch(_begin, columns, new, table)
    launch(_add_rows, columns, flat, table.reshape(-1), changes)
    seen = count + len(new)
    launch(_measure, len(partials) * (k + 1), rows, seen, table, target, bounds, partials)
    return tiles.by_leaf(partials.get())


@float64_kernel
def _begin(rows: Array, table: Array) -> None:
    """Averaging differences keeps a constant exact, so that its variance is exactly zero."""
    k, n = rows.shape
    for j in range(thread_index(), n, grid_size()):
        base, offset = np.float64(rows[0, j]), 0.0
        for i in range(1, k):
            offset += rows[i, j] - base
        table[0, j] = base + offset / k
        for power in range(1, table.shape[0]):
            table[power, j] = 0.0


@streaming
@float64_kernel
def _add_rows(rows: Array, table: Array, changes: Array) -> None:
    """A thread for each column. Flat arrays need fewer registers for their addresses."""
    n, end = changes.size, rows.size
    for j in range(thread_index(), n, grid_size()):
        origin, changed = table[j], changes[j]
        firsts, seconds = table[n + j], table[2 * n + j]
        thirds, fourths = table[3 * n + j], table[4 * n + j]
        before, last = rows[j] if end > n else rows.dtype.type(0), end - n + j
        for at in range(j, end, 4 * n):
            # Past the last row, it stands in with a weight of zero, so the loads start together.
            a, b = rows[at], rows[min(at + n, last)]
            c, d = rows[min(at + 2 * n, last)], rows[min(at + 3 * n, last)]
            changed += np.float32(int(a != before) + int(b != a) + int(c != b) + int(d != c))
            before = d
            sums = _power_sums(
                a - origin,
                (b - origin) * (at + n < end),
                (c - origin) * (at + 2 * n < end),
                (d - origin) * (at + 3 * n < end),
            )
            firsts, seconds = firsts + sums[0], seconds + sums[1]
            thirds, fourths = thirds + sums[2], fourths + sums[3]
        table[n + j], table[2 * n + j] = firsts, seconds
        table[3 * n + j], table[4 * n + j] = thirds, fourths
        changes[j] = changed


@streaming
@float64_kernel
def _measure(
    rows: Array, seen: int, table: Array, target: Array, edges: Array, partials: Array
) -> None:
    """A block for each row of a tile, and one for its columns. Neighbours share the cache."""
    k = rows.shape[0]
    tile, i = cuda.blockIdx.x // (k + 1), cuda.blockIdx.x % (k + 1)
    start, stop, share = edges[tile] + cuda.threadIdx.x, edges[tile + 1], 1 / seen
    if i == k:
        _measure_columns(seen, table, target, start, stop, partials[tile])
        return
    row, before = rows[i], rows[i - 1 if i else k - 1]
    square = spread = lagged = along_mean = along_error = 0.0
    for j in range(start, stop, BLOCK):
        value, mean = np.float64(row[j]), table[0, j] + table[1, j] * share
        centred = value - mean
        square += value * value
        spread += centred * centred
        lagged += centred * (before[j] - mean)
        along_mean += centred * mean
        along_error += centred * (mean - target[j])
    square, spread, lagged = block_sum(square), block_sum(spread), block_sum(lagged)
    along_mean, along_error = block_sum(along_mean), block_sum(along_error)
    if cuda.threadIdx.x == 0:
        found, at = partials[tile], COLUMN_SUMS + i
        found[at], found[at + k], found[at + 2 * k] = square, spread, lagged
        found[at + 3 * k], found[at + 4 * k] = along_mean, along_error


@device_function
def _measure_columns(
    seen: int, table: Array, target: Array, start: int, stop: int, found: Array
) -> None:
    spread = mean_square = error_square = 0.0
    for j in range(start, stop, BLOCK):
        offset = table[1, j] * (1 / seen)
        central, mean = table[2, j] - table[1, j] * offset, table[0, j] + offset
        spread += 0.0 if central < 0 else central
        mean_square += mean * mean
        error_square += (mean - target[j]) * (mean - target[j])
    spread, mean_square = block_sum(spread), block_sum(mean_square)
    error_square = block_sum(error_square)
    if cuda.threadIdx.x == 0:
        found[0] = spread / (seen - 1) if seen > 1 else math.nan
        found[1], found[2] = mean_square, error_square
