"""The dense inverse BFGS update: one pass that reads H, and one that rewrites it."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import Array, device_module, ieee_silently
from fastopt_kernels.cuda.reduction import (
    NO_SQUARES,
    add_square,
    group_sum,
    keep_max,
    keep_norm,
    keep_sum,
    larger,
    max_of,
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
    kernel,
    launch,
    streaming,
    thread_index,
)
from fastopt_kernels.formulas import bfgs as formulas
from fastopt_kernels.interface.bfgs import PRECISION, DenseSummary

_WARPS = BLOCK // WARP
_pair_scale = device_function(formulas.pair_scale)
_is_invalid_row = device_function(formulas.is_invalid_row)
_upward_drift = device_function(formulas.upward_drift)
_new_diagonal_entry = device_function(formulas.new_diagonal_entry)

# The work of order n is three kernels. Each leaves partials in these rows, and the host ends them.
_MOST_S, _MOST_Y, _MOST_DIAGONAL, _GRAD_NORM, _NON_FINITE, _INVALID = range(6)
_SY, _SS, _YU, _OLD_TERMS = range(6, 10)
_MOST_W, _S_TERMS, _W_TERMS, _LOST, _ROWS = range(10, 15)


def dense_product(H: Array, v: Array) -> Array:
    out = device_module().empty(len(H), H.dtype)
    launch(_multiply, blocks_for(len(H), _WARPS), H, v, out)
    return out


def bfgs_factors(H: Array, s: Array, y: Array, grad: Array) -> tuple[DenseSummary, Array]:
    xp, n = device_module(), len(H)
    Hy = xp.empty(n)
    launch(_multiply, blocks_for(n, _WARPS), H, y, Hy)
    return _factors(H, xp.empty(n, H.dtype), Hy, s, y, grad)


def factors_from_product(
    diagonal: Array, Hy: Array, s: Array, y: Array, grad: Array
) -> tuple[DenseSummary, Array]:
    return _factors(diagonal[None][:0], diagonal, Hy, s, y, grad)


def _factors(
    H: Array, diagonal: Array, Hy: Array, s: Array, y: Array, grad: Array
) -> tuple[DenseSummary, Array]:
    """Unless H is empty, it is probed, and fills `diagonal`."""
    xp, blocks = device_module(), min(blocks_for(s.size, BLOCK), BLOCK)
    partials, factors = xp.empty((_ROWS, blocks)), xp.empty((3, s.size), s.dtype)
    eps, tiny, margin, asymmetry = PRECISION[s.dtype]
    launch(_survey, blocks, H, diagonal, s, y, grad, asymmetry, partials)
    launch(_measure, blocks, diagonal, Hy, s, y, partials)
    launch(_factor, blocks, diagonal, Hy, s, y, eps, tiny, margin, partials, factors)
    return _summary(partials.get(), margin * eps), factors


@ieee_silently
def _summary(partials: Array, resolution: float) -> DenseSummary:
    sums, most = partials.sum(axis=1).tolist(), partials.max(axis=1).tolist()
    largest_s = most[_MOST_S] * formulas.pair_scale(most[_MOST_S], most[_MOST_Y])
    terms = sums[_OLD_TERMS] + abs(sums[_YU]), sums[_S_TERMS], sums[_W_TERMS]
    return DenseSummary(
        finite=float(not sums[_NON_FINITE]),
        sy=sums[_SY],
        ss=sums[_SS],
        grad_norm=math.hypot(*partials[_GRAD_NORM].tolist()),
        bound=formulas.entry_bound(most[_MOST_DIAGONAL], largest_s, most[_MOST_W]),
        valid=float(sums[_YU] >= 0 and not sums[_INVALID]),
        resolved=float(formulas.is_resolved(sums[_SY], *terms, sums[_LOST], resolution)),
    )


def bfgs_update(H: Array, factors: Array) -> None:
    launch(_add, blocks_for(len(H), 4), H, factors)


@streaming
@float64_kernel
def _multiply(H: Array, v: Array, out: Array) -> None:
    """A warp to each row."""
    n, lane = v.size, cuda.threadIdx.x % WARP
    for first in range(np.int64(cuda.blockIdx.x) * _WARPS, n, np.int64(cuda.gridDim.x) * _WARPS):
        row, own = first + cuda.threadIdx.x // WARP, 0.0
        if row < n:
            for j in range(lane, n, WARP):
                own += H[row, j] * np.float64(v[j])
        total = group_sum(own, WARP)
        if row < n and lane == 0:
            out[row] = total


@float64_kernel
def _survey(
    H: Array, diagonal: Array, s: Array, y: Array, grad: Array, asymmetry: float, partials: Array
) -> None:
    """The largest entries, from which the pair's scale follows, and all that can be wrong."""
    most_s = most_y = most_diagonal = non_finite = invalid = 0.0
    squares = NO_SQUARES
    for i in range(thread_index(), s.size, grid_size()):
        if H.size:
            diagonal[i] = H[i, i]
            invalid += _is_invalid_row(H, i, asymmetry)
        s_i, y_i = np.float64(s[i]), np.float64(y[i])
        grad_i = np.float64(grad[i]) if grad.size else 0.0
        if not (math.isfinite(s_i) and math.isfinite(y_i) and math.isfinite(grad_i)):
            non_finite += 1
        most_s, most_y = larger(most_s, abs(s_i)), larger(most_y, abs(y_i))
        most_diagonal = larger(most_diagonal, abs(np.float64(diagonal[i])))
        squares = add_square(squares, grad_i)
    keep_max(partials, _MOST_S, most_s)
    keep_max(partials, _MOST_Y, most_y)
    keep_max(partials, _MOST_DIAGONAL, most_diagonal)
    keep_norm(partials, _GRAD_NORM, squares)
    keep_sum(partials, _NON_FINITE, non_finite)
    keep_sum(partials, _INVALID, invalid)


@float64_kernel
def _measure(diagonal: Array, Hy: Array, s: Array, y: Array, partials: Array) -> None:
    """The dot products of the scaled pair."""
    scale = _pair_scale(max_of(partials[_MOST_S]), max_of(partials[_MOST_Y]))
    sy = ss = yu = old_terms = 0.0
    for i in range(thread_index(), s.size, grid_size()):
        s_i, y_i = np.float64(s[i]) * scale, np.float64(y[i]) * scale
        sy += s_i * y_i
        ss += s_i * s_i
        yu += y_i * (Hy[i] * scale)
        old_terms += diagonal[i] * y_i * y_i
    keep_sum(partials, _SY, sy)
    keep_sum(partials, _SS, ss)
    keep_sum(partials, _YU, yu)
    keep_sum(partials, _OLD_TERMS, old_terms)


@float64_kernel
def _factor(
    diagonal: Array,
    Hy: Array,
    s: Array,
    y: Array,
    eps: float,
    tiny: float,
    margin: float,
    partials: Array,
    factors: Array,
) -> None:
    """The factors, and the sizes by which their rounding errors are judged."""
    scale = _pair_scale(max_of(partials[_MOST_S]), max_of(partials[_MOST_Y]))
    sy, yu = sum_of(partials[_SY]), sum_of(partials[_YU])
    drift = _upward_drift(sum_of(partials[_OLD_TERMS]) + abs(yu), sy, eps)
    along_s = 0.5 * (1 + yu / sy)
    most_w = s_terms = w_terms = lost = 0.0
    for i in range(thread_index(), s.size, grid_size()):
        s_i, y_i, old = np.float64(s[i]) * scale, np.float64(y[i]) * scale, np.float64(diagonal[i])
        w = (along_s * s_i - Hy[i] * scale) / sy
        entry, loss = _new_diagonal_entry(old, 2 * s_i * w, s.size, drift, eps, tiny, margin)
        factors[0, i], factors[1, i], factors[2, i] = s_i, w, entry
        lost += loss
        s_terms += (s_i * y_i) * (s_i * y_i)
        w_terms += (w * y_i) * (w * y_i)
        most_w = larger(most_w, abs(w))
    keep_max(partials, _MOST_W, most_w)
    keep_sum(partials, _S_TERMS, s_terms)
    keep_sum(partials, _W_TERMS, w_terms)
    keep_sum(partials, _LOST, lost)


@streaming
@kernel
def _add(H: Array, factors: Array) -> None:
    """A block to four rows, whose loads are all in flight before the first store."""
    n, r0 = len(H), int(np.int64(cuda.blockIdx.x) * 4)
    # Beyond the last row, a thread writes that row's new entry again.
    r1, r2, r3 = min(r0 + 1, n - 1), min(r0 + 2, n - 1), min(r0 + 3, n - 1)
    f0, f1 = (factors[0, r0], factors[1, r0]), (factors[0, r1], factors[1, r1])
    f2, f3 = (factors[0, r2], factors[1, r2]), (factors[0, r3], factors[1, r3])
    for j in range(np.int64(cuda.threadIdx.x), n, BLOCK):
        column = factors[0, j], factors[1, j]
        H[r0, j], H[r1, j], H[r2, j], H[r3, j] = (
            H[r0, j] + _change(f0, column, r0 >= j),
            H[r1, j] + _change(f1, column, r1 >= j),
            H[r2, j] + _change(f2, column, r2 >= j),
            H[r3, j] + _change(f3, column, r3 >= j),
        )
    # The thread that has just added to a diagonal entry replaces it.
    row = r0 + cuda.threadIdx.x % 4
    if row < n and row % BLOCK == cuda.threadIdx.x:
        H[row, row] = factors[2, row]


@device_function
def _change(row: tuple[float, float], column: tuple[float, float], is_lower: bool) -> Array:
    """Of sᵢwⱼ + wᵢsⱼ only one product is rounded, so an entry and its mirror must pick the same."""
    (s_i, w_i), (s_j, w_j) = row, column
    return cuda.fma(s_i, w_j, w_i * s_j) if is_lower else cuda.fma(s_j, w_i, w_j * s_i)
