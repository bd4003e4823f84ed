"""L-BFGS in compact form. An update reads the history once, and a product reads it twice."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import LARGEST, Array, device_module
from fastopt_kernels.cuda.reduction import (
    NO_SQUARES,
    add_square,
    block_norm,
    block_sum,
    group_sum,
    new_partials,
    norm_of,
    root,
    sum_of,
)
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    WARP,
    blocks_for,
    cuda,
    device_function,
    float64_kernel,
    grid_size,
    launch,
    thread_index,
)
from fastopt_kernels.formulas import pairs as formulas
from fastopt_kernels.formulas.pairs import UPDATED, judge_for_ring, row_factor
from fastopt_kernels.interface.lbfgs import Ring

_WARPS = BLOCK // WARP
_to_float32_digits = device_function(formulas.to_float32_digits)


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
    xp, n, narrow = device_module(), s.size, ring.rows.itemsize < s.itemsize
    with_y, of_pair = new_partials(n, 2 * count), new_partials(n, 5)
    with_v = new_partials(n, 2 * max(count, slot + 1) if v.size else 0)
    _launch_project(ring.rows, 0, 2 * count, v, with_v, y, with_y)
    launch(_measure_pair, of_pair.shape[1], s, y, grad, narrow, of_pair)
    dots, summary, border = xp.empty(2 * count), xp.empty(6), xp.empty((2, count))
    launch(_summarise, 1, ring.inverse, ring.scales, slot, with_y, of_pair, dots, summary, border)
    sums = tuple(summary.get().tolist())
    status, gamma, scale, sy, yy = judge_for_ring(sums, gamma, LARGEST[s.dtype], narrow)
    if status != UPDATED:
        return status, math.nan, math.nan
    factors = row_factor(sums[2], scale, narrow), row_factor(sums[3], scale, narrow)
    launch(_store, blocks_for(n), *ring, s, y, border, slot, *factors, scale, sy, yy)
    if v.size:
        _complete(ring, 2 * slot, 2 * slot + 2, with_v, gamma, v, out)
    return status, gamma, yy / sy


def lbfgs_product(ring: Ring, count: int, gamma: float, v: Array, out: Array) -> None:
    _complete(ring, 0, 2 * count, new_partials(v.size, 2 * count), gamma, v, out)


def _complete(
    ring: Ring, first_row: int, end_row: int, partials: Array, gamma: float, v: Array, out: Array
) -> None:
    """Make a product, for which `partials` lacks only this range of rows."""
    xp, used = device_module(), len(partials)
    dots, weights = xp.empty(used), xp.empty(used)
    _launch_project(ring.rows, first_row, end_row, v, partials, v[:0], partials)
    launch(_weigh, min(used, 1), *ring[1:], gamma, partials, dots, weights)
    launch(_combine, blocks_for(v.size, BLOCK), ring.rows, weights, gamma, v, out)


def _launch_project(
    rows: Array, first_row: int, end_row: int, v: Array, with_v: Array, y: Array, with_y: Array
) -> None:
    blocks = -(-(end_row - first_row) // 4) * with_v.shape[1]
    launch(_project, blocks, rows, first_row, end_row, v, with_v, y, with_y)


@float64_kernel
def _project(
    rows: Array, first_row: int, end_row: int, v: Array, with_v: Array, y: Array, with_y: Array
) -> None:
    """Partial sums of a range of rows times v, and times y. Either vector may be empty.

    A block takes four rows over one part of the columns. Neighbouring blocks take the same part,
    so that they find the vectors in the second-level cache.
    """
    groups, parts, last = (end_row - first_row + 3) // 4, with_v.shape[1], end_row - 1
    part, r0 = cuda.blockIdx.x // groups, first_row + 4 * (cuda.blockIdx.x % groups)
    r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
    v0 = v1 = v2 = v3 = y0 = y1 = y2 = y3 = 0.0
    for i in range(part * BLOCK + cuda.threadIdx.x, rows.shape[1], parts * BLOCK):
        a, b, c, d = rows[r0, i], rows[r1, i], rows[r2, i], rows[r3, i]
        if v.size:
            x = np.float64(v[i])
            v0, v1, v2, v3 = v0 + a * x, v1 + b * x, v2 + c * x, v3 + d * x
        if y.size:
            x = _as_stored(y[i], rows.itemsize < y.itemsize)
            y0, y1, y2, y3 = y0 + a * x, y1 + b * x, y2 + c * x, y3 + d * x
    if v.size:
        _keep_sums(with_v, part, (r0, r1, r2, r3), (v0, v1, v2, v3))
    if y.size:
        _keep_sums(with_y, part, (r0, r1, r2, r3), (y0, y1, y2, y3))


@device_function
def _as_stored(value: float, narrow: bool) -> float:
    return _to_float32_digits(np.float64(value)) if narrow else np.float64(value)


@device_function
def _keep_sums(partials: Array, part: int, rows: tuple[int, ...], own: tuple[float, ...]) -> None:
    sum0, sum1 = block_sum(own[0]), block_sum(own[1])
    sum2, sum3 = block_sum(own[2]), block_sum(own[3])
    if cuda.threadIdx.x == 0:
        partials[rows[0], part], partials[rows[1], part] = sum0, sum1
        partials[rows[2], part], partials[rows[3], part] = sum2, sum3


@device_function
def _total_rows(partials: Array, scales: Array, totals: Array) -> None:
    """Sum each row with one warp, and scale it. The whole block may read `totals` afterwards."""
    lane = cuda.threadIdx.x % WARP
    for first in range(0, totals.size, _WARPS):
        row, own = first + cuda.threadIdx.x // WARP, 0.0
        if row < totals.size:
            for part in range(lane, partials.shape[1], WARP):
                own += partials[row, part]
        total = group_sum(own, WARP)
        if row < totals.size and lane == 0:
            totals[row] = total * scales[row]
    cuda.syncthreads()


@float64_kernel
def _weigh(
    inverse: Array,
    gram: Array,
    curvature: Array,
    scales: Array,
    gamma: float,
    partials: Array,
    dots: Array,
    weights: Array,
) -> None:
    """From S v and Y v, the weight that each row has in the product. One block does it all."""
    thread, count = cuda.threadIdx.x, dots.size // 2
    _total_rows(partials, scales, dots)
    z, middle = weights[1::2], dots[0::2]  # `middle` replaces S v, once z no longer needs that.
    for i in range(thread, count, BLOCK):
        total = 0.0
        for j in range(count):
            total += inverse[i, j] * dots[2 * j]
        z[i] = total
    cuda.syncthreads()
    for i in range(thread, count, BLOCK):
        total = 0.0
        for j in range(count):
            total += gram[j, i] * z[j]
        middle[i] = curvature[i] * z[i] + gamma * (total - dots[2 * i + 1])
    cuda.syncthreads()
    for i in range(thread, count, BLOCK):
        total = 0.0
        for j in range(count):
            total += inverse[j, i] * middle[j]
        weights[2 * i], weights[2 * i + 1] = total * scales[2 * i], -gamma * z[i] * scales[2 * i + 1]


@float64_kernel
def _combine(rows: Array, weights: Array, gamma: float, v: Array, out: Array) -> None:
    for i in range(thread_index(), v.size, grid_size()):
        total = gamma * np.float64(v[i])
        for row in range(0, weights.size, 2):
            total += weights[row] * rows[row, i] + weights[row + 1] * rows[row + 1, i]
        out[i] = total


@float64_kernel
def _measure_pair(s: Array, y: Array, grad: Array, narrow: bool, partials: Array) -> None:
    """Partials of the count of entries that are not finite, s·y, s·s, y·y and ‖grad‖."""
    faults = sy = ss = yy = 0.0
    squares = NO_SQUARES
    for i in range(thread_index(), s.size, grid_size()):
        s_i, y_i = np.float64(s[i]), np.float64(y[i])
        grad_i = np.float64(grad[i]) if grad.size else 0.0
        if not (math.isfinite(s_i) and math.isfinite(y_i) and math.isfinite(grad_i)):
            faults += 1
        s_i, y_i = _as_stored(s_i, narrow), _as_stored(y_i, narrow)
        sy += s_i * y_i
        ss += s_i * s_i
        yy += y_i * y_i
        squares = add_square(squares, grad_i)
    _keep_sums(partials, cuda.blockIdx.x, (0, 1, 2, 3), (faults, sy, ss, yy))
    grad_norm = block_norm(root(squares))
    if cuda.threadIdx.x == 0:
        partials[4, cuda.blockIdx.x] = grad_norm


@float64_kernel
def _summarise(
    inverse: Array,
    scales: Array,
    slot: int,
    with_y: Array,
    of_pair: Array,
    dots: Array,
    summary: Array,
    border: Array,
) -> None:
    count, size = border.shape[1], 0.0
    _total_rows(with_y, scales, dots)
    for i in range(cuda.threadIdx.x, count, BLOCK):
        column = yy = 0.0
        if i != slot:
            for j in range(count):
                if j != slot:
                    column += inverse[i, j] * dots[2 * j]
            yy = dots[2 * i + 1]
        border[0, i], border[1, i] = column, yy
        size += abs(column) + abs(yy)
    size, faults, grad_norm = block_sum(size), sum_of(of_pair[0]), norm_of(of_pair[4])
    sy, ss, yy = sum_of(of_pair[1]), sum_of(of_pair[2]), sum_of(of_pair[3])
    if cuda.threadIdx.x == 0:
        summary[0] = 0.0 if faults else 1.0
        summary[1], summary[2], summary[3], summary[4], summary[5] = sy, ss, yy, grad_norm, size


@float64_kernel
def _store(
    rows: Array,
    inverse: Array,
    gram: Array,
    curvature: Array,
    scales: Array,
    s: Array,
    y: Array,
    border: Array,
    slot: int,
    s_factor: float,
    y_factor: float,
    scale: float,
    sy: float,
    yy: float,
) -> None:
    for i in range(thread_index(), s.size, grid_size()):
        rows[2 * slot, i], rows[2 * slot + 1, i] = (
            np.float64(s[i]) * s_factor,
            np.float64(y[i]) * y_factor,
        )
    for i in range(thread_index(), border.shape[1], grid_size()):
        if i != slot:
            inverse[slot, i], inverse[i, slot] = 0.0, -(border[0, i] * scale) / sy
            gram[slot, i] = gram[i, slot] = border[1, i] * scale
    if thread_index() == 0:
        inverse[slot, slot], gram[slot, slot], curvature[slot] = 1 / sy, yy, sy
        scales[2 * slot], scales[2 * slot + 1] = scale / s_factor, scale / y_factor
