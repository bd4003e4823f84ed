"""The dense inverse BFGS update: one pass that reads H, and one that rewrites it."""

from __future__ import annotations

import math

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.pairs import all_finite
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.simd import dots
from fastopt_kernels.cpu.sums import dot, euclidean_norm
from fastopt_kernels.cpu.threads import parallel_for, parallel_for_backwards, thread_count
from fastopt_kernels.formulas.bfgs import (
    entry_bound,
    is_invalid_row,
    is_resolved,
    new_diagonal_entry,
    pair_scale,
    upward_drift,
)
from fastopt_kernels.interface.bfgs import PRECISION, DenseSummary

_THREADED_FROM = 3 << 16

for _formula in (
    pair_scale,
    is_invalid_row,
    upward_drift,
    new_diagonal_entry,
    entry_bound,
    is_resolved,
):
    register_jitable(_formula)


def dense_product(H: Array, v: Array) -> Array:
    out = np.empty(len(H), H.dtype)
    _product(H, v, out, thread_count(H.size, _THREADED_FROM))
    return out


def bfgs_factors(H: Array, s: Array, y: Array, grad: Array) -> tuple[DenseSummary, Array]:
    factors, threads = np.empty((3, len(H)), H.dtype), thread_count(H.size, _THREADED_FROM)
    summary = _probe_and_factor(H, s, y, grad, factors, threads, *PRECISION[H.dtype])
    return DenseSummary(*summary), factors


def factors_from_product(
    diagonal: Array, Hy: Array, s: Array, y: Array, grad: Array
) -> tuple[DenseSummary, Array]:
    factors, (eps, tiny, margin, _) = np.empty((3, s.size), s.dtype), PRECISION[s.dtype]
    summary = _factor(diagonal, Hy.copy(), s, y, grad, True, factors, eps, tiny, margin)
    return DenseSummary(*summary), factors


def bfgs_update(H: Array, factors: Array) -> None:
    _update(H, factors, thread_count(H.size, _THREADED_FROM))


@kernel
def _product(H: Array, v: Array, out: Array, threads: int) -> None:
    parallel_for(threads, (len(H) + 3) // 4, _multiply, (H, v, out))


@kernel
def _multiply(H: Array, v: Array, out: Array, first: int, end: int) -> None:
    """Four rows share each load of v, and give the memory system four streams to fetch at once."""
    last = len(H) - 1
    for a in range(4 * first, 4 * end, 4):
        b, c, d = min(a + 1, last), min(a + 2, last), min(a + 3, last)
        out[a], out[b], out[c], out[d] = dots((v,), (H[a], H[b], H[c], H[d]))


@kernel
def _probe_and_factor(
    H: Array,
    s: Array,
    y: Array,
    grad: Array,
    factors: Array,
    threads: int,
    eps: float,
    tiny: float,
    margin: float,
    asymmetry: float,
) -> tuple[float, ...]:
    Hy, diagonal, invalid = np.empty(s.size), factors[2], False
    _product(H, y, Hy, threads)
    for i in range(s.size):
        diagonal[i] = H[i, i]
        invalid |= is_invalid_row(H, i, asymmetry)
    return _factor(diagonal, Hy, s, y, grad, not invalid, factors, eps, tiny, margin)  # type: ignore[no-any-return]


@kernel
def _factor(
    diagonal: Array,
    Hy: Array,
    s: Array,
    y: Array,
    grad: Array,
    valid: bool,
    factors: Array,
    eps: float,
    tiny: float,
    margin: float,
) -> tuple[float, ...]:
    """Fill the factors, whose last row may be `diagonal`, and return a summary's fields.

    Hy is overwritten.
    """
    n = s.size
    u, scaled_s, scaled_y = Hy, np.empty(n), np.empty(n)
    largest_s = largest_y = largest_h = 0.0
    for i in range(n):
        largest_s, largest_y = max(largest_s, abs(s[i])), max(largest_y, abs(y[i]))
        largest_h = max(largest_h, abs(diagonal[i]))

    scale, old_terms = pair_scale(largest_s, largest_y), 0.0
    for i in range(n):
        scaled_s[i], scaled_y[i], u[i] = s[i] * scale, y[i] * scale, Hy[i] * scale
        old_terms += diagonal[i] * scaled_y[i] * scaled_y[i]
    sy, yu = dot(scaled_s, scaled_y), dot(scaled_y, u)
    old_terms += abs(yu)

    along_s, drift = 0.5 * (1 + yu / sy), upward_drift(old_terms, sy, eps)
    largest_w = s_terms = w_terms = 0.0
    lost = 0
    for i in range(n):
        w = (along_s * scaled_s[i] - u[i]) / sy
        old, growth = np.float64(diagonal[i]), 2 * scaled_s[i] * w
        entry, loss = new_diagonal_entry(old, growth, n, drift, eps, tiny, margin)
        factors[0, i], factors[1, i], factors[2, i] = scaled_s[i], w, entry
        lost += loss
        s_terms += (scaled_s[i] * scaled_y[i]) ** 2
        w_terms += (w * scaled_y[i]) ** 2
        if abs(w) > largest_w or math.isnan(w):
            largest_w = abs(w)
    return (
        np.float64(all_finite(s) and all_finite(y) and all_finite(grad)),
        sy,
        dot(scaled_s, scaled_s),
        euclidean_norm(grad),
        entry_bound(largest_h, largest_s * scale, largest_w),
        np.float64(valid and yu >= 0),
        np.float64(is_resolved(sy, old_terms, s_terms, w_terms, lost, margin * eps)),
    )


@kernel
def _update(H: Array, factors: Array, threads: int) -> None:
    parallel_for_backwards(threads, len(H), _add, (H, factors))


@kernel
def _add(H: Array, factors: Array, first_row: int, end_row: int) -> None:
    """Strict arithmetic keeps H symmetric: a fused multiply-add would round one product only."""
    # Backwards, since the rows that the product read last are still in the cache.
    for i in range(end_row - 1, first_row - 1, -1):
        s, w = factors[0, i], factors[1, i]
        for j in range(uint64(len(H))):
            H[i, j] += s * factors[1, j] + w * factors[0, j]
        H[i, i] = factors[2, i]
