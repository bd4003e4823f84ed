"""L-BFGS in compact form. An update reads the history once, and a product reads it twice."""

from __future__ import annotations

import math

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from fastopt_kernels.arrays import LARGEST, Array
from fastopt_kernels.cpu.pairs import all_finite, column_totals
from fastopt_kernels.cpu.runtime import kernel, share
from fastopt_kernels.cpu.simd import dots, weighted_sum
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
_BLOCK, _LONG_BLOCK = 1024, 16384
_LONG_FROM = 1 << 18
_THREADED_FROM = 3 << 16
# The sums of a new pair, which follow those of the rows. Above the least, none has underflowed.
_SY, _SS, _YY = range(-3, 0)
_LEAST_SUM = 2.0**-900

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
    narrow, blocks, used = rows.itemsize < s.itemsize, _blocks(s.size), 2 * max(count, slot + 1)
    with_y, with_v = np.zeros((blocks, used + 3)), np.zeros((blocks, used))
    grad_norms = np.empty(blocks)
    parallel_for(threads, blocks, _measure, (rows, slot, s, y, grad, v, with_y, with_v, grad_norms))
    totals, grad_norm = column_totals(with_y), euclidean_norm(grad_norms)
    sy, ss, yy = totals[_SY], totals[_SS], totals[_YY]
    # Finite sums prove finite entries, so the vectors are seldom read again.
    finite = math.isfinite(ss + yy + grad_norm) or (
        all_finite(s) and all_finite(y) and all_finite(grad)
    )
    border = np.zeros((2, count))
    border_size = _fill_border(inverse, slot, _scaled(totals[:used], scales), border)
    sums = np.float64(finite), sy, ss, yy, grad_norm, border_size
    status, gamma, scale, scaled_sy, scaled_yy = judge_for_ring(sums, gamma, largest, narrow)
    if status != UPDATED:
        return status, math.nan, math.nan

    s_factor, y_factor = row_factor(ss, scale, narrow), row_factor(yy, scale, narrow)
    scales[2 * slot], scales[2 * slot + 1] = scale / s_factor, scale / y_factor
    for i in range(count):
        inverse[slot, i], inverse[i, slot] = 0.0, -(border[0, i] * scale) / scaled_sy
        gram[slot, i] = gram[i, slot] = border[1, i] * scale
    inverse[slot, slot], gram[slot, slot], curvature[slot] = 1 / scaled_sy, scaled_yy, scaled_sy

    # s·v and y·v were taken before the pair was scaled, which in range makes no difference.
    projections = column_totals(with_v)
    sv, yv = projections[2 * slot], projections[2 * slot + 1]
    is_fused = min(abs(sv), abs(yv)) > _LEAST_SUM and math.isfinite(sv + yv)
    projections[2 * slot], projections[2 * slot + 1] = sv * s_factor, yv * y_factor
    weights = _weights(ring[1:], gamma, projections) if is_fused else np.empty(0)
    arguments = (rows, slot, s_factor, y_factor, s, y, weights, gamma, v, out)
    parallel_for_backwards(threads, blocks, _store_and_combine, arguments)
    if v.size and not is_fused:
        _product(ring, used // 2, gamma, v, out, threads)
    return status, gamma, scaled_yy / scaled_sy


@kernel
def _product(
    ring: tuple[Array, ...], count: int, gamma: float, v: Array, out: Array, threads: int
) -> None:
    rows, blocks = ring[0], _blocks(v.size)
    partials = np.empty((blocks, 2 * count))
    parallel_for(threads, blocks, _project, (rows, v, partials))
    weights = _weights(ring[1:], gamma, column_totals(partials))
    parallel_for_backwards(threads, blocks, _combine, (rows, weights, gamma, v, out))


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _two_pairs(rows: Array, first: int, second: int, start: int) -> tuple[Array, ...]:
    """The pairs that begin at these rows, from a column on: four streams to fetch at once."""
    return (
        rows[first][start:],
        rows[first + 1][start:],
        rows[second][start:],
        rows[second + 1][start:],
    )


@kernel
def _project(rows: Array, v: Array, partials: Array, first_block: int, end_block: int) -> None:
    """Multiply each block of the rows by that block of v."""
    blocks, used = partials.shape
    for block in range(first_block, end_block):
        start, stop = share(v.size, block, blocks)
        sums = partials[block]
        for a in range(0, used, 4):
            b = min(a + 2, used - 2)
            four = _two_pairs(rows, a, b, start)
            sums[a], sums[a + 1], sums[b], sums[b + 1] = dots((v[start:stop],), four)


@kernel
def _weights(small: tuple[Array, ...], gamma: float, projections: Array) -> Array:
    """From S v and Y v, the weight that each row has in the product."""
    inverse, gram, curvature, scales = small
    projections = _scaled(projections, scales)
    count = projections.size // 2
    sv, z, weights = np.empty(count), np.empty(count), np.zeros(2 * count)
    for i in range(count):
        sv[i] = projections[2 * i]
    for i in range(count):
        z[i] = dot(sv, inverse[i])
    for i in range(count):
        middle = curvature[i] * z[i] + gamma * (dot(z, gram[i]) - projections[2 * i + 1])
        for j in range(count):
            weights[2 * j] += inverse[i, j] * middle
        weights[2 * i + 1] = -gamma * z[i]
    return _scaled(weights, scales)


@kernel
def _scaled(values: Array, scales: Array) -> Array:
    for row in range(values.size):
        values[row] *= scales[row]
    return values


@kernel
def _combine(
    rows: Array, weights: Array, gamma: float, v: Array, out: Array, first: int, end: int
) -> None:
    """Add the weighted rows to γ v, in float64, rounding once at the end."""
    blocks, used = _blocks(v.size), weights.size
    room = np.empty(-(-v.size // blocks))
    # Backwards, since the blocks that were projected last are still in the cache.
    for block in range(end - 1, first - 1, -1):
        start, stop = share(v.size, block, blocks)
        sums = room[: stop - start]
        for a in range(0, used, 4):
            b = min(a + 2, used - 2)
            four = _two_pairs(rows, a, b, start)
            others = (weights[b], weights[b + 1]) if b > a else (0.0, 0.0)
            w = (weights[a], weights[a + 1], *others)
            if used <= 4:
                weighted_sum((gamma, *w), (v[start:], *four), out[start:stop])
            elif a == 0:
                weighted_sum((gamma, *w), (v[start:], *four), sums)
            elif a + 4 < used:
                weighted_sum((1.0, *w), (sums, *four), sums)
            else:
                weighted_sum((1.0, *w), (sums, *four), out[start:stop])


@kernel
def _fill_border(inverse: Array, slot: int, with_y: Array, border: Array) -> float:
    """From S y and Y y, write R⁻¹ S y and Y y for the pairs that stay, and sum their magnitudes."""
    count, size = border.shape[1], 0.0
    for i in range(count):
        if i != slot:
            for j in range(count):
                if j != slot:
                    border[0, i] += inverse[i, j] * with_y[2 * j]
            border[1, i] = with_y[2 * i + 1]
        size += abs(border[0, i]) + abs(border[1, i])
    return size


@kernel
def _measure(
    rows: Array,
    slot: int,
    s: Array,
    y: Array,
    grad: Array,
    v: Array,
    with_y: Array,
    with_v: Array,
    grad_norms: Array,
    first_block: int,
    end_block: int,
) -> None:
    """For each block, the rows times y and times v, with the new pair in place of `slot`'s."""
    (blocks, used), narrow, new = with_v.shape, rows.itemsize < s.itemsize, 2 * slot
    rounded = np.empty((2, -(-s.size // blocks) if narrow else 0), s.dtype)
    for block in range(first_block, end_block):
        start, stop = share(s.size, block, blocks)
        s_block = _round(s[start:stop], rounded[0]) if narrow else s[start:stop]
        y_block = _round(y[start:stop], rounded[1]) if narrow else y[start:stop]
        v_block, by_y, by_v = v[start:stop], with_y[block], with_v[block]
        pair = s_block, y_block
        by_y[_SS], by_y[_SY], _, by_y[_YY] = dots(pair, pair)
        if v.size:
            by_v[new], by_v[new + 1] = dots((v_block,), pair)
        for row in range(0, used - 2, 4):
            a, b = row, min(row + 2, used - 4)
            a, b = a + 2 * (a >= new), b + 2 * (b >= new)  # Past the pair that is to go.
            four = _two_pairs(rows, a, b, start)
            if v.size:
                both = dots((y_block, v_block), four)
                by_y[a], by_y[a + 1], by_y[b], by_y[b + 1] = both[:4]
                by_v[a], by_v[a + 1], by_v[b], by_v[b + 1] = both[4:]
            else:
                by_y[a], by_y[a + 1], by_y[b], by_y[b + 1] = dots((y_block,), four)
        grad_norms[block] = euclidean_norm(grad[start:stop])


@kernel
def _round(values: Array, room: Array) -> Array:
    for i in range(uint64(values.size)):
        room[i] = to_float32_digits(values[i])
    return room[: values.size]


@kernel
def _store_and_combine(
    rows: Array,
    slot: int,
    s_factor: float,
    y_factor: float,
    s: Array,
    y: Array,
    weights: Array,
    gamma: float,
    v: Array,
    out: Array,
    first_block: int,
    end_block: int,
) -> None:
    """Store each block of the pair, and if there are weights, use it while it is in the cache.

    Narrow rows are rounded by the store, as `to_float32_digits` rounded them for the sums.
    """
    for block in range(end_block - 1, first_block - 1, -1):
        start, stop = share(s.size, block, _blocks(s.size))
        weighted_sum((s_factor,), (s[start:],), rows[2 * slot][start:stop])
        weighted_sum((y_factor,), (y[start:],), rows[2 * slot + 1][start:stop])
        if weights.size:
            _combine(rows, weights, gamma, v, out, block, block + 1)
