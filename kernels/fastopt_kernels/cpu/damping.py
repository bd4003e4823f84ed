"""The blend behind every damping: one pass for both dot products, and one that writes."""

from __future__ import annotations

import math

import numpy as np
from numba import prange, uint64
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.pairs import column_totals
from fastopt_kernels.cpu.runtime import (
    kernel,
    share,
    summing_kernel,
    thread_count,
    threaded_kernel,
)

RESCALE = 2.0**1000
_SMALLEST_SAFE_SUM = 2.0**-960
_BLOCK = 4096
_THREADED_FROM = 1 << 15


@register_jitable  # type: ignore[untyped-decorator]
def probe_scale(has: float, full: float) -> float:
    """A factor for the probe that brings these sums into range. It does not affect θ."""
    size = abs(has) + abs(full)
    if size < _SMALLEST_SAFE_SUM:
        return RESCALE
    return 1.0 if size < math.inf else 1 / RESCALE


@register_jitable  # type: ignore[untyped-decorator]
def blend_weight(has: float, full: float, mu: float) -> float:
    """θ. Products are compared, not ratios, so that a zero vector is simply left alone."""
    if full > 0 and has < mu * full:
        theta = (1 - mu) * full / (full - has)
        if theta < 1:
            return theta
    return 1.0


def damp(
    vector: Array, target: Array, probe: Array, mu: float, probe_copy: Array
) -> tuple[Array, Array]:
    n = vector.size
    out, partials = np.empty(n, vector.dtype), np.empty((-(-n // _BLOCK), 2))
    threads = thread_count(n, _THREADED_FROM)
    if threads > 1:
        _measure_threaded(vector, target, probe, partials, threads)
        theta = _theta(vector, target, probe, partials, mu)
        _blend_threaded(vector, target, probe, theta, out, probe_copy, threads)
    else:
        _measure(vector, target, probe, partials, 0, len(partials))
        theta = _theta(vector, target, probe, partials, mu)
        _blend(vector, target, probe, theta, out, probe_copy, 0, n)
    return out, np.float64(theta)


@summing_kernel
def _measure(
    vector: Array, target: Array, probe: Array, partials: Array, first_block: int, end_block: int
) -> None:
    for block in range(first_block, end_block):
        has = full = 0.0
        for i in range(uint64(block * _BLOCK), uint64(min(probe.size, (block + 1) * _BLOCK))):
            has += vector[i] * np.float64(probe[i])
            full += target[i] * np.float64(probe[i])
        partials[block, 0], partials[block, 1] = has, full


@threaded_kernel
def _measure_threaded(
    vector: Array, target: Array, probe: Array, partials: Array, threads: int
) -> None:
    for thread in prange(threads):
        first, end = share(len(partials), np.int64(thread), threads)
        _measure(vector, target, probe, partials, first, end)


@kernel
def _theta(vector: Array, target: Array, probe: Array, partials: Array, mu: float) -> float:
    has, full = column_totals(partials)
    scale = probe_scale(has, full)
    if scale != 1 and probe.itemsize == 8:  # Products of float32 numbers are always in range.
        has = full = 0.0
        for i in range(probe.size):
            has += vector[i] * (probe[i] * scale)
            full += target[i] * (probe[i] * scale)
    return float(blend_weight(has, full, mu))


@kernel
def _blend(
    vector: Array,
    target: Array,
    probe: Array,
    theta: float,
    out: Array,
    probe_copy: Array,
    start: int,
    stop: int,
) -> None:
    for i in range(uint64(start), uint64(stop)):
        out[i] = vector[i] if theta == 1 else theta * vector[i] + (1 - theta) * target[i]
        if probe_copy.size:
            probe_copy[i] = probe[i]


@threaded_kernel
def _blend_threaded(
    vector: Array,
    target: Array,
    probe: Array,
    theta: float,
    out: Array,
    probe_copy: Array,
    threads: int,
) -> None:
    for thread in prange(threads):
        start, stop = share(out.size, np.int64(thread), threads)
        _blend(vector, target, probe, theta, out, probe_copy, start, stop)
