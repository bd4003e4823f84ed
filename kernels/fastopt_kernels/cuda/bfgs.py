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
from fastopt_kernels.interface.bfgs import Summary

_WARPS = BLOCK // WARP
_pair_scale = device_function(formulas.pair_scale)


def dense_product(H: Array, v: Array) -> Array:
    out = device_module().empty(len(H), H.dtype)
    launch(_multiply, blocks_for(len(H), _WARPS), H, v, out)
    return out


def bfgs_factors(H: Array, s: Array, y: Array, grad: Array) -> tuple[Array, Array]:
    xp, n = device_module(), len(H)
    u, summary, factors = xp.empty(n), xp.empty(len(Summary._fields)), xp.empty((2, n), H.dtype)
    launch(_multiply, blocks_for(n, _WARPS), H, y, u)
    launch(_factors, 1, H, s, y, grad, u, summary, factors)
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
    H: Array, s: Array, y: Array, grad: Array, u: Array, summary: Array, factors: Array
) -> None:
    """One block does all the work of order n, which is small beside a pass over H."""
    n, thread = s.size, cuda.threadIdx.x
    largest_s = largest_y = largest_h = largest_grad = 0.0
    for i in range(thread, n, BLOCK):
        largest_s = larger(largest_s, abs(np.float64(s[i])))
        largest_y = larger(largest_y, abs(np.float64(y[i])))
        largest_h = larger(largest_h, abs(np.float64(H[i, i])))
        if grad.size:
            largest_grad = larger(largest_grad, abs(np.float64(grad[i])))
    largest_s, largest_y = block_max(largest_s), block_max(largest_y)
    largest_input = larger(larger(largest_s, largest_y), block_max(largest_grad))

    scale = _pair_scale(largest_s, largest_y)
    sy = ss = yu = 0.0
    for i in range(thread, n, BLOCK):
        s_i, y_i = np.float64(s[i]) * scale, np.float64(y[i]) * scale
        sy += s_i * y_i
        ss += s_i * s_i
        yu += y_i * (u[i] * scale)
    sy, ss, yu = block_sum(sy), block_sum(ss), block_sum(yu)

    along_s, largest_w = 0.5 * (1 + yu / sy), 0.0
    for i in range(thread, n, BLOCK):
        s_i = np.float64(s[i]) * scale
        w = (along_s * s_i - u[i] * scale) / sy
        factors[0, i], factors[1, i] = s_i, w
        largest_w = larger(largest_w, abs(w))
    largest_s, largest_w = largest_s * scale, block_max(largest_w)
    # A positive definite matrix has its largest entry on the diagonal.
    bound = block_max(largest_h) + 2 * largest_s * largest_w + largest_s + largest_w
    grad_norm = norm_of(grad)
    if thread == 0:
        summary[0] = 1.0 if largest_input < math.inf else 0.0
        summary[1], summary[2], summary[3], summary[4] = sy, ss, grad_norm, bound


@kernel
def _add(H: Array, factors: Array) -> None:
    """A block to four rows, whose loads are all in flight before the first store."""
    n = len(H)
    for r0 in range(np.int64(cuda.blockIdx.x) * 4, n, np.int64(cuda.gridDim.x) * 4):
        # Beyond the last row, a thread writes that row's new entry again.
        r1, r2, r3 = min(r0 + 1, n - 1), min(r0 + 2, n - 1), min(r0 + 3, n - 1)
        for j in range(cuda.threadIdx.x, n, BLOCK):
            H[r0, j], H[r1, j], H[r2, j], H[r3, j] = (
                H[r0, j] + _change(factors, r0, j),
                H[r1, j] + _change(factors, r1, j),
                H[r2, j] + _change(factors, r2, j),
                H[r3, j] + _change(factors, r3, j),
            )


@device_function
def _change(factors: Array, i: int, j: int) -> Array:
    """sᵢwⱼ + wᵢsⱼ. Only one product is rounded, so an entry and its mirror must pick the same."""
    s_i, w_i, s_j, w_j = factors[0, i], factors[1, i], factors[0, j], factors[1, j]
    return cuda.fma(s_i, w_j, w_i * s_j) if i >= j else cuda.fma(s_j, w_i, w_j * s_i)
