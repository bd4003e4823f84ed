"""L-BFGS in compact form. An update reads the history once, and a product reads it twice."""

from __future__ import annotations

import math

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from fastopt_kernels.arrays import LARGEST, Array
from fastopt_kernels.cpu.pairs import all_finite, column_totals, four_dots, pair_sums
from fastopt_kernels.cpu.runtime import kernel, share, summing_kernel
from fastopt_kernels.cpu.sums import dot, euclidean_norm
from fastopt_kernels.cpu.threads import parallel_for, parallel_for_backwards, thread_count
from fastopt_kernels.formulas.pairs import (
    UPDATED,
    judge_for_ring,
    pair_status,
    row_factor,
    to_float32_digits,
)
from fastopt_kernels.interface.lbfgs import Ring

# The columns of a vector that stay in the cache while all rows go by. Rows that come from main
# memory are read faster in long runs, as the prefetcher has to find each run anew.
_BLOCK, _LONG_BLOCK = 1024, 8192
_LONG_FROM = 1 << 18
_THREADED_FROM = 3 << 16

for _formula in (pair_status, judge_for_ring, row_factor, to_float32_digits):
    register_jitable(_formula)


def lbfgs_update(
    ring: Ring,
    count: int,
    slot: int,
    gamma: float,
    s: Array,
    y: Array,
    grad: Array,
    v: Array,
    out: Array,
) -> tuple[int, float, float]:
    threads, largest = _threads(count, s.size), LARGEST[s.dtype]
    # Numba takes a plain tuple faster than a named one.
    return _update(tuple(ring), count, slot, gamma, largest, s, y, grad, v, out, threads)  # type: ignore[no-any-return]


def lbfgs_product(ring: Ring, count: int, gamma: float, v: Array, out: Array) -> None:
    _product(tuple(ring), count, gamma, v, out, _threads(count, v.size))


def _threads(count: int, n: int) -> int:
    return thread_count((2 * count + 2) * n, _THREADED_FROM) if n > _BLOCK else 1


@kernel
def _blocks(n: int) -> int:
    """It depends on n alone, so that sums have the same bits for any number of threads."""
    return -(-n // (_BLOCK if n < _LONG_FROM else _LONG_BLOCK))


@kernel
def _update(
    ring: tuple[Array, ...],
    count: int,
    slot: int,
    gamma: float,
    largest: float,
    s: Array,
    y: Array,
    grad: Array,
    v: Array,
    out: Array,
    threads: int,
) -> tuple[int, float, float]:
    rows, inverse, gram, curvature, scales = ring
    narrow = rows.itemsize < s.itemsize
    with_v = np.empty((_blocks(s.size), 2 * max(count, slot + 1) if v.size else 0))
    border = np.empty((2, count))
    sums = _border(ring, slot, s, y, grad, v, with_v, border, threads)
    status, gamma, scale, sy, yy = judge_for_ring(sums, gamma, largest, narrow)
    if status != UPDATED:
        return status, math.nan, math.nan

    s_factor, y_factor = row_factor(sums[2], scale, narrow), row_factor(sums[3], scale, narrow)
    parallel_for(threads, s.size, _copy, (rows, slot, s_factor, y_factor, s, y))
    scales[2 * slot], scales[2 * slot + 1] = scale / s_factor, scale / y_factor
    for i in range(count):
        inverse[slot, i], inverse[i, slot] = 0.0, -(border[0, i] * scale) / sy
        gram[slot, i] = gram[i, slot] = border[1, i] * scale
    inverse[slot, slot], gram[slot, slot], curvature[slot] = 1 / sy, yy, sy
    if v.size:
        _complete(ring, 2 * slot, 2 * slot + 2, with_v, gamma, v, out, threads)
    return status, gamma, yy / sy


@kernel
def _product(
    ring: tuple[Array, ...], count: int, gamma: float, v: Array, out: Array, threads: int
) -> None:
    partials = np.empty((_blocks(v.size), 2 * count))
    _complete(ring, np.int64(0), 2 * count, partials, gamma, v, out, threads)


@kernel
def _complete(
    ring: tuple[Array, ...],
    first_row: int,
    end_row: int,
    partials: Array,
    gamma: float,
    v: Array,
    out: Array,
    threads: int,
) -> None:
    """Make a product, for which `partials` lacks only this range of rows."""
    rows, blocks = ring[0], len(partials)
    parallel_for(threads, blocks, _project, (rows, first_row, end_row, v, partials))
    weights = _weights(ring[1:], gamma, partials)
    parallel_for_backwards(threads, blocks, _combine, (rows, weights, gamma, v, out, blocks))


@kernel
def _project(
    rows: Array,
    first_row: int,
    end_row: int,
    v: Array,
    partials: Array,
    first_block: int,
    end_block: int,
) -> None:
    """Multiply each block of a range of rows by that block of v."""
    for block in range(first_block, end_block):
        start, stop = share(v.size, block, len(partials))
        v_block, sums = v[start:stop], partials[block]
        for row in range(first_row, end_row, 4):
            four_dots(rows, row, end_row, start, v_block, sums)


@kernel
def _weights(small: tuple[Array, ...], gamma: float, partials: Array) -> Array:
    """From S v and Y v, the weight that each row has in the product."""
    inverse, gram, curvature, scales = small
    dots = _scaled(column_totals(partials), scales)
    count = dots.size // 2
    sv, z, weights = np.empty(count), np.empty(count), np.zeros(2 * count)
    for i in range(count):
        sv[i] = dots[2 * i]
    for i in range(count):
        z[i] = dot(sv, inverse[i])
    for i in range(count):
        middle = curvature[i] * z[i] + gamma * (dot(z, gram[i]) - dots[2 * i + 1])
        for j in range(count):
            weights[2 * j] += inverse[i, j] * middle
        weights[2 * i + 1] = -gamma * z[i]
    return _scaled(weights, scales)


@kernel
def _scaled(values: Array, scales: Array) -> Array:
    for row in range(values.size):
        values[row] *= scales[row]
    return values


@summing_kernel
def _combine(
    rows: Array,
    weights: Array,
    gamma: float,
    v: Array,
    out: Array,
    blocks: int,
    first_block: int,
    end_block: int,
) -> None:
    """Add the weighted rows to a multiple of v, in float64, rounding once at the end."""
    sums = np.empty(-(-v.size // blocks))
    used = weights.size
    # Backwards, since the blocks that were projected last are still in the cache.
    for block in range(end_block - 1, first_block - 1, -1):
        first, end = share(v.size, block, blocks)
        start, size = uint64(first), uint64(end - first)
        for i in range(size):
            sums[i] = gamma * v[start + i]
        if used % 4:
            a, b = weights[used - 2], weights[used - 1]
            for i in range(size):
                sums[i] += a * rows[used - 2, start + i] + b * rows[used - 1, start + i]
        for row in range(used - used % 4 - 4, -1, -4):
            a, b, c, d = weights[row], weights[row + 1], weights[row + 2], weights[row + 3]
            for i in range(size):
                j = start + i
                sums[i] += (
                    a * rows[row, j]
                    + b * rows[row + 1, j]
                    + c * rows[row + 2, j]
                    + d * rows[row + 3, j]
                )
        for i in range(size):
            out[start + i] = sums[i]


@kernel
def _border(
    ring: tuple[Array, ...],
    slot: int,
    s: Array,
    y: Array,
    grad: Array,
    v: Array,
    with_v: Array,
    border: Array,
    threads: int,
) -> tuple[float, ...]:
    """Fill `border` and `with_v`, and return the sums by which the pair is judged."""
    rows, inverse, _, _, scales = ring
    blocks, count = len(with_v), border.shape[1]
    partials, grad_norms = np.zeros((blocks, 2 * count + 3)), np.empty(blocks)
    arguments = (rows, slot, s, y, grad, v, partials, grad_norms, with_v)
    parallel_for(threads, blocks, _measure, arguments)
    totals, border_size = column_totals(partials), 0.0
    _scaled(totals[: 2 * count], scales)
    for i in range(count):
        column = yy = 0.0
        if i != slot:
            for j in range(count):
                if j != slot:
                    column += inverse[i, j] * totals[2 * j]
            yy = totals[2 * i + 1]
        border[0, i], border[1, i] = column, yy
        border_size += abs(column) + abs(yy)
    sy, ss, yy, grad_norm = totals[-3], totals[-2], totals[-1], euclidean_norm(grad_norms)
    # Finite sums prove finite entries, so the vectors are seldom read again.
    finite = math.isfinite(ss + yy + grad_norm) or (
        all_finite(s) and all_finite(y) and all_finite(grad)
    )
    return 1.0 if finite else 0.0, sy, ss, yy, grad_norm, border_size


@kernel
def _measure(
    rows: Array,
    slot: int,
    s: Array,
    y: Array,
    grad: Array,
    v: Array,
    partials: Array,
    grad_norms: Array,
    with_v: Array,
    first_block: int,
    end_block: int,
) -> None:
    """For each block: the rows times y, then s·y, s·s and y·y; and the rows times v.

    The pair in `slot` is not read. If it stays after all, these sums are not used.
    """
    used, narrow = partials.shape[1] - 3, rows.itemsize < s.itemsize
    rounded = np.empty((2, -(-s.size // len(partials)) if narrow else 0), s.dtype)
    for block in range(first_block, end_block):
        start, stop = share(s.size, block, len(partials))
        s_block = _round(s[start:stop], rounded[0]) if narrow else s[start:stop]
        y_block = _round(y[start:stop], rounded[1]) if narrow else y[start:stop]
        sy, ss, yy = pair_sums(s_block, y_block)
        partials[block, used], partials[block, used + 1], partials[block, used + 2] = sy, ss, yy
        v_block, y_sums, v_sums = v[start:stop], partials[block], with_v[block]
        for first_row, end_row in ((np.int64(0), 2 * slot), (2 * slot + 2, used)):
            for row in range(first_row, end_row, 4):
                four_dots(rows, row, end_row, start, y_block, y_sums)
                if v.size:
                    four_dots(rows, row, end_row, start, v_block, v_sums)
        grad_norms[block] = euclidean_norm(grad[start:stop])


@kernel
def _round(values: Array, room: Array) -> Array:
    for i in range(uint64(values.size)):
        room[i] = to_float32_digits(values[i])
    return room[: values.size]


@kernel
def _copy(
    rows: Array,
    slot: int,
    s_factor: float,
    y_factor: float,
    s: Array,
    y: Array,
    start: int,
    stop: int,
) -> None:
    """Narrow rows are rounded by the store, as `to_float32_digits` rounded them for the sums."""
    for i in range(uint64(start), uint64(stop)):
        rows[2 * slot, i] = s[i] * s_factor
    for i in range(uint64(start), uint64(stop)):
        rows[2 * slot + 1, i] = y[i] * y_factor
