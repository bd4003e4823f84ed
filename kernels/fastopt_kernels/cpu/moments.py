"""Running moments of a stream of gradient samples, in one pass over the rows and the table."""

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel, summing_kernel
from fastopt_kernels.cpu.sums import sum_of_squares, total
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.formulas.moments import power_sums, tiles_of
from fastopt_kernels.interface.moments import COLUMN_SUMS

_TILE = 2048  # Columns whose sums, and a few rows of them, stay in a core's cache.
_THREADED_FROM = 1 << 15
_power_sums = kernel(power_sums)


def accumulate(
    rows: Array,
    first: int,
    count: int,
    table: Array,
    changes: Array,
    target: Array,
    edges: tuple[int, ...],
) -> Array:
    tiles = tiles_of(edges, _TILE)
    partials = np.empty(tiles.partials_shape(len(rows)))
    arguments = rows, first, count, table, changes, target, tiles.edges, partials
    if rows.size < _THREADED_FROM:  # Then the threads' code need not even be compiled.
        _sweep(*arguments, 0, len(partials))
    else:
        _sweep_on_threads(arguments, thread_count(rows.size, _THREADED_FROM))
    return tiles.by_leaf(partials)


@kernel
def _sweep_on_threads(arguments: tuple[Array, ...], threads: int) -> None:
    parallel_for(threads, len(arguments[-1]), _sweep, arguments)


@kernel
def _sweep(
    rows: Array,
    first: int,
    count: int,
    table: Array,
    changes: Array,
    target: Array,
    edges: Array,
    partials: Array,
    first_tile: int,
    end_tile: int,
) -> None:
    k, n = rows.shape
    seen, scratch = count + k - first, np.empty((3, min(n, _TILE)))
    share = 1 / seen
    for tile in range(first_tile, end_tile):
        start, stop = edges[tile], edges[tile + 1]
        if count == 0:
            _begin(rows, first, table, start, stop)
        _add_rows(rows, first, table, start, stop)
        _count_changes(rows, first, changes[start:stop], start)

        width, found = stop - start, partials[tile]
        mean, error, spread = scratch[0, :width], scratch[1, :width], scratch[2, :width]
        origin, offsets, squares = table[0, start:stop], table[1, start:stop], table[2, start:stop]
        aim = target[start:stop]
        for j in range(width):  # Apart, so that each loop has few enough arrays to vectorise.
            mean[j] = origin[j] + offsets[j] * share
        for j in range(width):
            error[j] = mean[j] - aim[j]
        for j in range(width):
            central = squares[j] - offsets[j] * (offsets[j] * share)
            spread[j] = 0.0 if central < 0 else central
        found[0] = total(spread) / (seen - 1)
        found[1], found[2] = sum_of_squares(mean), sum_of_squares(error)
        _measure_rows(rows, start, mean, error, found[COLUMN_SUMS:])


@kernel
def _begin(rows: Array, first: int, table: Array, start: int, stop: int) -> None:
    """Averaging differences keeps a constant exact, so that its variance is exactly zero."""
    for power in range(len(table)):
        sums = table[power, start:stop]
        for j in range(sums.size):
            sums[j] = 0.0
    origin, base = table[0, start:stop], rows[first, start:stop]
    for i in range(first + 1, len(rows)):
        row = rows[i, start:stop]
        for j in range(origin.size):
            origin[j] += np.float64(row[j]) - base[j]
    for j in range(origin.size):
        origin[j] = base[j] + origin[j] / (len(rows) - first)


@kernel
def _add_rows(rows: Array, first: int, table: Array, start: int, stop: int) -> None:
    """Four rows at a time, since the table's loads and stores cost more than the arithmetic."""
    origin, firsts, seconds = table[0, start:stop], table[1, start:stop], table[2, start:stop]
    thirds, fourths = table[3, start:stop], table[4, start:stop]
    last = len(rows) - 1
    for i in range(first, last + 1, 4):
        # Past the last row, it stands in with a weight of zero.
        row_a, row_b = rows[i, start:stop], rows[min(i + 1, last), start:stop]
        row_c, row_d = rows[min(i + 2, last), start:stop], rows[min(i + 3, last), start:stop]
        has_b, has_c, has_d = i + 1 <= last, i + 2 <= last, i + 3 <= last
        for j in range(origin.size):
            base = origin[j]
            a, b = row_a[j] - base, (row_b[j] - base) * has_b
            c, d = (row_c[j] - base) * has_c, (row_d[j] - base) * has_d
            first_powers, squares, cubes, fourth_powers = _power_sums(a, b, c, d)
            firsts[j] += first_powers
            seconds[j] += squares
            thirds[j] += cubes
            fourths[j] += fourth_powers


@kernel
def _count_changes(rows: Array, first: int, changes: Array, start: int) -> None:
    stop = start + changes.size
    if len(rows) - first == 1:
        row = rows[first, start:stop]
        for j in range(changes.size):
            changes[j] += np.float32(row[j] != 0)
    for i in range(first + 1, len(rows)):
        row, before = rows[i, start:stop], rows[i - 1, start:stop]
        for j in range(changes.size):
            changes[j] += np.float32(row[j] != before[j])


@summing_kernel
def _measure_rows(rows: Array, start: int, mean: Array, error: Array, found: Array) -> None:
    k, stop = len(rows), start + mean.size
    for i in range(k):
        row, before = rows[i, start:stop], rows[i - 1 if i else k - 1, start:stop]
        square = spread = lagged = along_mean = along_error = 0.0
        for j in range(mean.size):
            value = float(np.float64(row[j]))
            centred = _less(value, mean[j])
            square += value * value
            spread += centred * centred
            lagged += centred * _less(before[j], mean[j])
            along_mean += centred * mean[j]
            along_error += centred * error[j]
        found[i], found[k + i], found[2 * k + i] = square, spread, lagged
        found[3 * k + i], found[4 * k + i] = along_mean, along_error


@kernel
def _less(value: float, mean: float) -> float:
    """Compiled apart, so that the caller's reordering cannot undo the centring."""
    return value - mean
