"""The dense inverse BFGS update: one pass that reads H, and one that rewrites it."""

from __future__ import annotations

import math

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.pairs import all_finite, four_dots
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.sums import dot, euclidean_norm
from fastopt_kernels.cpu.threads import parallel_for, parallel_for_backwards, thread_count
from fastopt_kernels.formulas.bfgs import (
    entry_bound,
    is_invalid_row,
    new_diagonal_entry,
    pair_scale,
    upward_drift,
)
from fastopt_kernels.interface.bfgs import PRECISION, DenseSummary

_THREADED_FROM = 3 << 16
_SUMMARY_SIZE = len(DenseSummary._fields)

for _formula in (pair_scale, is_invalid_row, upward_drift, new_diagonal_entry, entry_bound):
    register_jitable(_formula)


def dense_product(H: Array, v: Array) -> Array:
    out = np.empty(len(H), H.dtype)
    _product(H, v, out, thread_count(H.size, _THREADED_FROM))
    return out


def bfgs_factors(H: Array, s: Array, y: Array, grad: Array) -> tuple[Array, Array]:
    summary, factors = np.empty(_SUMMARY_SIZE), np.empty((3, len(H)), H.dtype)
    threads = thread_count(H.size, _THREADED_FROM)
    _factors(H, s, y, grad, summary, factors, threads, *PRECISION[H.dtype])
    return summary, factors


def bfgs_update(H: Array, factors: Array) -> None:
    _update(H, factors, thread_count(H.size, _THREADED_FROM))


@kernel
def _product(H: Array, v: Array, out: Array, threads: int) -> None:
    # Rows are dealt in fours, so that each meets the same code for any number of threads.
    parallel_for(threads, (len(H) + 3) // 4, _multiply, (H, v, out))


@kernel
def _multiply(H: Array, v: Array, out: Array, first: int, end: int) -> None:
    for row in range(4 * first, 4 * end, 4):
        four_dots(H, row, len(H), v, np.int64(0), v.size, out)


@kernel
def _factors(
    H: Array,
    s: Array,
    y: Array,
    grad: Array,
    summary: Array,
    factors: Array,
    threads: int,
    eps: float,
    tiny: float,
    margin: float,
    asymmetry: float,
) -> None:
    n = s.size
    u, scaled_s, scaled_y = np.empty(n), np.empty(n), np.empty(n)
    diagonal = factors[2]  # It holds the old entries until the new ones replace them.
    _product(H, y, u, threads)
    largest_s = largest_y = largest_h = 0.0
    invalid = False
    for i in range(n):
        largest_s, largest_y = max(largest_s, abs(s[i])), max(largest_y, abs(y[i]))
        diagonal[i], largest_h = H[i, i], max(largest_h, abs(H[i, i]))
        invalid |= is_invalid_row(H, i, asymmetry)

    scale, old_terms = pair_scale(largest_s, largest_y), 0.0
    for i in range(n):
        scaled_s[i], scaled_y[i], u[i] = s[i] * scale, y[i] * scale, u[i] * scale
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
        factors[0, i], factors[1, i], diagonal[i] = scaled_s[i], w, entry
        lost += loss
        s_terms += (scaled_s[i] * scaled_y[i]) ** 2
        w_terms += (w * scaled_y[i]) ** 2
        if abs(w) > largest_w or math.isnan(w):
            largest_w = abs(w)
    terms = old_terms + 2 * math.sqrt(s_terms) * math.sqrt(w_terms)
    summary[0] = all_finite(s) and all_finite(y) and all_finite(grad)
    summary[1], summary[2], summary[3] = sy, dot(scaled_s, scaled_s), euclidean_norm(grad)
    summary[4] = entry_bound(largest_h, largest_s * scale, largest_w)
    summary[5], summary[6] = yu >= 0 and not invalid, margin * eps * terms <= sy and lost < 2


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
