"""The blend behind every damping: one pass for the dot products, and one that writes."""

from __future__ import annotations

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import block_sum, new_partials, sum_of
from fastopt_kernels.cuda.runtime import (
    cuda,
    device_function,
    float64_kernel,
    grid_size,
    launch,
    streaming,
    thread_index,
)
from fastopt_kernels.formulas import damping as formulas
from fastopt_kernels.formulas.damping import RESCALE

_probe_scale = device_function(formulas.probe_scale)
_blend_weight = device_function(formulas.blend_weight)


def damp(
    vector: Array, target: Array, probe: Array, mu: float, probe_copy: Array
) -> tuple[Array, Array]:
    xp, n = device_module(), vector.size
    out, theta = xp.empty(n, vector.dtype), xp.empty(1)
    # Products of float32 numbers are always in range, so only float64 needs the rescaled sums.
    partials = new_partials(n, 6 if vector.dtype == np.float64 else 2)
    blocks = partials.shape[1]
    launch(_measure, blocks, vector, target, probe, partials)
    launch(_blend, blocks, vector, target, probe, partials, mu, out, probe_copy, theta)
    return out, theta.reshape(())


@streaming
@float64_kernel
def _measure(vector: Array, target: Array, probe: Array, partials: Array) -> None:
    """Both dot products, with the probe as it is, enlarged and reduced: there is no second try."""
    rescaled = len(partials) > 2
    has = full = has_up = full_up = has_down = full_down = 0.0
    for i in range(thread_index(), probe.size, grid_size()):
        a, b, x = np.float64(vector[i]), np.float64(target[i]), np.float64(probe[i])
        has, full = has + a * x, full + b * x
        if rescaled:
            up, down = x * RESCALE, x * (1 / RESCALE)
            has_up, full_up = has_up + a * up, full_up + b * up
            has_down, full_down = has_down + a * down, full_down + b * down
    _keep_sums(partials, 0, has, full)
    if rescaled:
        _keep_sums(partials, 2, has_up, full_up)
        _keep_sums(partials, 4, has_down, full_down)


@device_function
def _keep_sums(partials: Array, row: int, has: float, full: float) -> None:
    has, full = block_sum(has), block_sum(full)
    if cuda.threadIdx.x == 0:
        partials[row, cuda.blockIdx.x], partials[row + 1, cuda.blockIdx.x] = has, full


@streaming
@float64_kernel
def _blend(
    vector: Array,
    target: Array,
    probe: Array,
    partials: Array,
    mu: float,
    out: Array,
    probe_copy: Array,
    theta_out: Array,
) -> None:
    has, full = sum_of(partials[0]), sum_of(partials[1])
    scale = _probe_scale(has, full)
    if scale != 1 and len(partials) > 2:  # Every thread has the same sums, so all go the same way.
        row = 2 if scale > 1 else 4
        has, full = sum_of(partials[row]), sum_of(partials[row + 1])
    theta = _blend_weight(has, full, mu)
    if thread_index() == 0:
        theta_out[0] = theta
    for i in range(thread_index(), out.size, grid_size()):
        a, b, x = np.float64(vector[i]), np.float64(target[i]), probe[i]
        out[i] = a if theta == 1 else theta * a + (1 - theta) * b
        if probe_copy.size:
            probe_copy[i] = x
