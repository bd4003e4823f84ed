"""L-BFGS in compact form. An update reads the history once, and a product reads it twice."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import LARGEST, Array, device_module
from fastopt_kernels.cuda.reduction import (
    NO_SQUARES,
    add_square,
    block_sum,
    keep_norm,
    keep_sum,
    new_partials,
    norm_of,
    sum_of,
    sum_rows,
)
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    blocks_for,
    cuda,
    device_function,
    float64_kernel,
    grid_size,
    launch,
    partner,
    streaming,
    thread_index,
)
from fastopt_kernels.formulas import pairs as formulas
from fastopt_kernels.formulas.pairs import UPDATED, judge_for_ring, row_factor
from fastopt_kernels.interface.lbfgs import Ring

# The rows of a pair's partials. The first counts the entries that are not finite.
_FAULTS, _SY, _SS, _YY, _GRAD_NORM, _PAIR_ROWS = range(6)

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
    with_y, of_pair = new_partials(n, 2 * count), new_partials(n, _PAIR_ROWS)
    with_v = new_partials(n, 2 * max(count, slot + 1) if v.size else 0)
    blocks = _blocks_to_project(2 * count, with_y)
    launch(_project_both, blocks, ring.rows, v, with_v, y, with_y)
    launch(_measure_pair, of_pair.shape[1], s, y, grad, narrow, of_pair)
    dots, summary, border = xp.empty(2 * count), xp.empty(6), xp.empty((2, count))
    launch(_summarise, 1, ring.inverse, ring.scales, slot, with_y, of_pair, dots, summary, border)
    sums = tuple(summary.get().tolist())
    status, gamma, scale, sy, yy = judge_for_ring(sums, gamma, LARGEST[s.dtype], narrow)
    if status != UPDATED:
        return status, math.nan, math.nan
    factors = row_factor(sums[2], scale, narrow), row_factor(sums[3], scale, narrow)
    launch(_store, blocks_for(n), ring, s, y, border, slot, *factors, scale, sy, yy)
    if v.size:
        _complete(ring, 2 * slot, 2 * slot + 2, with_v, gamma, v, out)
    return status, gamma, yy / sy


def lbfgs_product(ring: Ring, count: int, gamma: float, v: Array, out: Array) -> None:
    _complete(ring, 0, 2 * count, new_partials(v.size, 2 * count), gamma, v, out)


def _complete(
    ring: Ring, first_row: int, end_row: int, partials: Array, gamma: float, v: Array, out: Array
) -> None:
    """Make a product, for which `partials` lacks only this range of rows."""
    used = len(partials)
    weights = device_module().empty(2 * used + 1)
    project(ring.rows, first_row, end_row, v, partials)
    launch(_weigh, 1, *ring[1:], gamma, partials, weights)
    combine(ring.rows, 0, used, weights, v, out)


def project(rows: Array, first_row: int, end_row: int, v: Array, partials: Array) -> None:
    """Partial sums of a range of rows times v, at those rows' indices."""
    blocks = _blocks_to_project(end_row - first_row, partials)
    launch(_project, blocks, rows, first_row, end_row, v, partials)


def combine(
    rows: Array, first_row: int, end_row: int, weights: Array, v: Array, out: Array
) -> None:
    """Write a weighted sum to `out`, which may be v. The weights are v's, and then the rows'."""
    launch(_combine, blocks_for(v.size, BLOCK), rows, first_row, end_row, weights, v, out)


def _blocks_to_project(rows: int, partials: Array) -> int:
    return int(-(-rows // 4) * partials.shape[1])


@device_function
def _share(first_row: int, end_row: int) -> tuple[int, tuple[int, int, int, int]]:
    """The part of the columns, and the four rows, that this block takes.

    Neighbouring blocks take the same part, so that they find the vector in the second-level cache.
    """
    groups, last = (end_row - first_row + 3) // 4, end_row - 1
    r0 = first_row + 4 * (cuda.blockIdx.x % groups)
    return cuda.blockIdx.x // groups, (r0, min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last))


@streaming
@float64_kernel
def _project(rows: Array, first_row: int, end_row: int, v: Array, partials: Array) -> None:
    part, own_rows = _share(first_row, end_row)
    r0, r1, r2, r3 = own_rows
    v0 = v1 = v2 = v3 = 0.0
    for i in range(part * BLOCK + cuda.threadIdx.x, v.size, partials.shape[1] * BLOCK):
        a, b, c, d, x = rows[r0, i], rows[r1, i], rows[r2, i], rows[r3, i], np.float64(v[i])
        v0, v1, v2, v3 = v0 + a * x, v1 + b * x, v2 + c * x, v3 + d * x
    _keep_sums(partials, part, own_rows, (v0, v1, v2, v3))


@streaming
@float64_kernel
def _project_both(rows: Array, v: Array, with_v: Array, y: Array, with_y: Array) -> None:
    """`_project` for a new pair's y and, unless it is empty, for v, from one read of the rows."""
    part, own_rows = _share(0, len(with_y))
    r0, r1, r2, r3 = own_rows
    v0 = v1 = v2 = v3 = y0 = y1 = y2 = y3 = 0.0
    for i in range(part * BLOCK + cuda.threadIdx.x, y.size, with_y.shape[1] * BLOCK):
        a, b, c, d = rows[r0, i], rows[r1, i], rows[r2, i], rows[r3, i]
        x, z = np.float64(v[i]) if v.size else 0.0, _as_stored(y[i], rows.itemsize < y.itemsize)
        v0, v1, v2, v3 = v0 + a * x, v1 + b * x, v2 + c * x, v3 + d * x
        y0, y1, y2, y3 = y0 + a * z, y1 + b * z, y2 + c * z, y3 + d * z
    _keep_sums(with_y, part, own_rows, (y0, y1, y2, y3))
    if v.size:
        _keep_sums(with_v, part, own_rows, (v0, v1, v2, v3))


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


@float64_kernel
def _weigh(
    inverse: Array,
    gram: Array,
    curvature: Array,
    scales: Array,
    gamma: float,
    partials: Array,
    room: Array,
) -> None:
    """From S v and Y v, the weights for `combine`, at the start of `room`. One block does it."""
    thread, count = cuda.threadIdx.x, len(partials) // 2
    weights, dots = room[1 : 1 + 2 * count], room[1 + 2 * count :]
    if thread == 0:
        room[0] = gamma
    sum_rows(partials, dots)
    z, middle = weights[1::2], dots[0::2]  # `middle` replaces S v, once z no longer needs that.
    for i in range(thread, count, BLOCK):
        total = 0.0
        for j in range(count):
            total += inverse[i, j] * (dots[2 * j] * scales[2 * j])
        z[i] = total
    cuda.syncthreads()
    for i in range(thread, count, BLOCK):
        total = 0.0
        for j in range(count):
            total += gram[j, i] * z[j]
        middle[i] = curvature[i] * z[i] + gamma * (total - dots[2 * i + 1] * scales[2 * i + 1])
    cuda.syncthreads()
    for i in range(thread, count, BLOCK):
        total = 0.0
        for j in range(count):
            total += inverse[j, i] * middle[j]
        weights[2 * i], weights[2 * i + 1] = (
            total * scales[2 * i],
            -gamma * z[i] * scales[2 * i + 1],
        )


@streaming
@float64_kernel
def _combine(
    rows: Array, first_row: int, end_row: int, weights: Array, v: Array, out: Array
) -> None:
    count, last_four = end_row - first_row, first_row + ((end_row - first_row) & -4)
    for i in range(thread_index(), v.size, grid_size()):
        total = weights[0] * np.float64(v[i])
        for k in range(0, count & -4, 4):
            row = first_row + k
            a, b, c, d = rows[row, i], rows[row + 1, i], rows[row + 2, i], rows[row + 3, i]
            total += (
                weights[k + 1] * a + weights[k + 2] * b + weights[k + 3] * c + weights[k + 4] * d
            )
        for row in range(last_four, end_row):
            total += weights[1 + row - first_row] * rows[row, i]
        out[i] = total


@streaming
@float64_kernel
def _measure_pair(s: Array, y: Array, grad: Array, narrow: bool, partials: Array) -> None:
    faults = sy = ss = yy = 0.0
    squares = NO_SQUARES
    for i in range(thread_index(), s.size, grid_size()):
        s_i, y_i = _as_stored(s[i], narrow), _as_stored(y[i], narrow)
        grad_i = np.float64(grad[i]) if grad.size else 0.0
        if not (math.isfinite(s[i]) and math.isfinite(y[i]) and math.isfinite(grad_i)):
            faults += 1
        sy += s_i * y_i
        ss += s_i * s_i
        yy += y_i * y_i
        squares = add_square(squares, grad_i)
    keep_sum(partials, _FAULTS, faults)
    keep_sum(partials, _SY, sy)
    keep_sum(partials, _SS, ss)
    keep_sum(partials, _YY, yy)
    keep_norm(partials, _GRAD_NORM, squares)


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
    """The small matrices' new border, and the sums by which `judge_for_ring` decides."""
    count, size = border.shape[1], 0.0
    sum_rows(with_y, dots)
    for i in range(cuda.threadIdx.x, count, BLOCK):
        column = yy = 0.0
        if i != slot:
            for j in range(count):
                if j != slot:
                    column += inverse[i, j] * (dots[2 * j] * scales[2 * j])
            yy = dots[2 * i + 1] * scales[2 * i + 1]
        border[0, i], border[1, i] = column, yy
        size += abs(column) + abs(yy)
    size, faults, grad_norm = (
        block_sum(size),
        sum_of(of_pair[_FAULTS]),
        norm_of(of_pair[_GRAD_NORM]),
    )
    sy, ss, yy = sum_of(of_pair[_SY]), sum_of(of_pair[_SS]), sum_of(of_pair[_YY])
    if cuda.threadIdx.x == 0:
        summary[0] = 0.0 if faults else 1.0
        summary[1], summary[2], summary[3], summary[4], summary[5] = sy, ss, yy, grad_norm, size


@streaming
@float64_kernel
def _store(
    ring: Ring,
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
    rows, inverse, gram, curvature, scales = ring
    for i in range(thread_index(), s.size, 2 * grid_size()):
        j = partner(i, s.size)
        s_i, y_i, s_j, y_j = np.float64(s[i]), np.float64(y[i]), np.float64(s[j]), np.float64(y[j])
        rows[2 * slot, i], rows[2 * slot + 1, i] = s_i * s_factor, y_i * y_factor
        rows[2 * slot, j], rows[2 * slot + 1, j] = s_j * s_factor, y_j * y_factor
    for i in range(thread_index(), border.shape[1], grid_size()):
        if i != slot:
            inverse[slot, i], inverse[i, slot] = 0.0, -(border[0, i] * scale) / sy
            gram[slot, i] = gram[i, slot] = border[1, i] * scale
    if thread_index() == 0:
        inverse[slot, slot], gram[slot, slot], curvature[slot] = 1 / sy, yy, sy
        scales[2 * slot], scales[2 * slot + 1] = scale / s_factor, scale / y_factor
