"""The blend behind every damping: one pass for both dot products, and one that writes."""

from __future__ import annotations

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.pairs import column_totals
from fastopt_kernels.cpu.runtime import kernel, summing_kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.formulas.damping import blend_weight, probe_scale

_BLOCK = 4096
_THREADED_FROM = 1 << 15


register_jitable(probe_scale)
register_jitable(blend_weight)


def damp(
    vector: Array, target: Array, probe: Array, mu: float, probe_copy: Array
) -> tuple[Array, Array]:
    out, threads = np.empty(vector.size, vector.dtype), thread_count(vector.size, _THREADED_FROM)
    return out, _damp(vector, target, probe, mu, out, probe_copy, threads)


@kernel
def _damp(
    vector: Array, target: Array, probe: Array, mu: float, out: Array, copy: Array, threads: int
) -> float:
    partials = np.empty((-(-out.size // _BLOCK), 2))
    parallel_for(threads, len(partials), _measure, (vector, target, probe, partials))
    theta: float = _theta(vector, target, probe, partials, mu)
    parallel_for(threads, out.size, _blend, (vector, target, probe, theta, out, copy))
    return theta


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
