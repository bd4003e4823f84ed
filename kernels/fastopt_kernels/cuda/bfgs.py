"""The dense inverse BFGS update: one pass that reads H, and one that rewrites it."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import block_max, block_sum, group_sum, larger, norm_of
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    WARP,
    blocks_for,
    cuda,
    device_function,
    float64_kernel,
    kernel,
    launch,
)
from fastopt_kernels.formulas import bfgs as formulas
from fastopt_kernels.interface.bfgs import PRECISION, DenseSummary

_WARPS = BLOCK // WARP
_pair_scale = device_function(formulas.pair_scale)
_is_invalid_row = device_function(formulas.is_invalid_row)
_upward_drift = device_function(formulas.upward_drift)
_new_diagonal_entry = device_function(formulas.new_diagonal_entry)
_entry_bound = device_function(formulas.entry_bound)


def dense_product(H: Array, v: Array) -> Array:
    out = device_module().empty(len(H), H.dtype)
    launch(_multiply, blocks_for(len(H), _WARPS), H, v, out)
    return out


def bfgs_factors(H: Array, s: Array, y: Array, grad: Array) -> tuple[Array, Array]:
    xp, n = device_module(), len(H)
    u, summary, factors = (
        xp.empty(n),
        xp.empty(len(DenseSummary._fields)),
        xp.empty((3, n), H.dtype),
    )
    launch(_multiply, blocks_for(n, _WARPS), H, y, u)
    launch(_factors, 1, H, s, y, grad, u, summary, factors, *PRECISION[H.dtype])
    return summary, factors


def bfgs_update(H: Array, factors: Array) -> None:
    launch(_add, blocks_for(len(H), 4), H, factors)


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
def _factors(
    H: Array,
    s: Array,
    y: Array,
    grad: Array,
    u: Array,
    summary: Array,
    factors: Array,
    eps: float,
    tiny: float,
    margin: float,
    asymmetry: float,
) -> None:
    """One block does all the work of order n, which is small beside a pass over H."""
    n, thread = s.size, cuda.threadIdx.x
    largest_s = largest_y = largest_h = largest_grad = invalid = 0.0
    for i in range(thread, n, BLOCK):
        largest_s = larger(largest_s, abs(np.float64(s[i])))
        largest_y = larger(largest_y, abs(np.float64(y[i])))
        largest_h = larger(largest_h, abs(np.float64(H[i, i])))
        if _is_invalid_row(H, i, asymmetry):
            invalid = 1.0
        if grad.size:
            largest_grad = larger(largest_grad, abs(np.float64(grad[i])))
    largest_s, largest_y = block_max(largest_s), block_max(largest_y)
    largest_input = larger(larger(largest_s, largest_y), block_max(largest_grad))

    scale = _pair_scale(largest_s, largest_y)
    sy = ss = yu = old_terms = 0.0
    for i in range(thread, n, BLOCK):
        s_i, y_i = np.float64(s[i]) * scale, np.float64(y[i]) * scale
        sy += s_i * y_i
        ss += s_i * s_i
        yu += y_i * (u[i] * scale)
        old_terms += H[i, i] * y_i * y_i
    sy, ss, yu = block_sum(sy), block_sum(ss), block_sum(yu)
    old_terms = block_sum(old_terms) + abs(yu)

    along_s, drift = 0.5 * (1 + yu / sy), _upward_drift(old_terms, sy, eps)
    largest_w = s_terms = w_terms = lost = 0.0
    for i in range(thread, n, BLOCK):
        s_i, y_i, old = np.float64(s[i]) * scale, np.float64(y[i]) * scale, np.float64(H[i, i])
        w = (along_s * s_i - u[i] * scale) / sy
        entry, loss = _new_diagonal_entry(old, 2 * s_i * w, n, drift, eps, tiny, margin)
        factors[0, i], factors[1, i], factors[2, i] = s_i, w, entry
        lost += loss
        s_terms += (s_i * y_i) * (s_i * y_i)
        w_terms += (w * y_i) * (w * y_i)
        largest_w = larger(largest_w, abs(w))
    bound = _entry_bound(block_max(largest_h), largest_s * scale, block_max(largest_w))
    terms = old_terms + 2 * math.sqrt(block_sum(s_terms)) * math.sqrt(block_sum(w_terms))
    grad_norm, invalid, lost = norm_of(grad), block_sum(invalid), block_sum(lost)
    if thread == 0:
        summary[0] = 1.0 if largest_input < math.inf else 0.0
        summary[1], summary[2], summary[3], summary[4] = sy, ss, grad_norm, bound
        summary[5] = 1.0 if yu >= 0 and invalid == 0 else 0.0
        summary[6] = 1.0 if margin * eps * terms <= sy and lost < 2 else 0.0


@kernel
def _add(H: Array, factors: Array) -> None:
    """A block to four rows, whose loads are all in flight before the first store."""
    n = len(H)
    for r0 in range(np.int64(cuda.blockIdx.x) * 4, n, np.int64(cuda.gridDim.x) * 4):
        # Beyond the last row, a thread writes that row's new entry again.
        r1, r2, r3 = min(r0 + 1, n - 1), min(r0 + 2, n - 1), min(r0 + 3, n - 1)
        for j in range(cuda.threadIdx.x, n, BLOCK):
            H[r0, j], H[r1, j], H[r2, j], H[r3, j] = (
                _new_entry(H, factors, r0, j),
                _new_entry(H, factors, r1, j),
                _new_entry(H, factors, r2, j),
                _new_entry(H, factors, r3, j),
            )


@device_function
def _new_entry(H: Array, factors: Array, i: int, j: int) -> Array:
    """Of sᵢwⱼ + wᵢsⱼ only one product is rounded, so an entry and its mirror must pick the same."""
    s_i, w_i, s_j, w_j = factors[0, i], factors[1, i], factors[0, j], factors[1, j]
    change = cuda.fma(s_i, w_j, w_i * s_j) if i >= j else cuda.fma(s_j, w_i, w_j * s_i)
    new = H[i, j] + change
    return factors[2, i] if i == j else new
