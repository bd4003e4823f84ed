"""The blend behind every damping: one pass for the dot products, and one that writes."""

from __future__ import annotations

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import keep_sum, new_partials, sum_of
from fastopt_kernels.cuda.runtime import (
    device_function,
    float64_kernel,
    grid_size,
    launch,
    partner,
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
    plain = up = down = (0.0, 0.0)
    i = thread_index()
    while i < probe.size:  # As a `for` loop it would be unrolled, and spill registers.
        j = i + grid_size()
        first = _entries(vector, target, probe, i)
        second = _entries(vector, target, probe, j) if j < probe.size else (0.0, 0.0, 0.0)
        plain = _add(_add(plain, first, 1.0), second, 1.0)
        if len(partials) > 2:
            up = _add(_add(up, first, RESCALE), second, RESCALE)
            down = _add(_add(down, first, 1 / RESCALE), second, 1 / RESCALE)
        i = j + grid_size()
    _keep_sums(partials, 0, plain)
    if len(partials) > 2:
        _keep_sums(partials, 2, up)
        _keep_sums(partials, 4, down)


@device_function
def _entries(vector: Array, target: Array, probe: Array, i: int) -> tuple[float, float, float]:
    return np.float64(vector[i]), np.float64(target[i]), np.float64(probe[i])


@device_function
def _add(
    sums: tuple[float, float], entries: tuple[float, float, float], scale: float
) -> tuple[float, float]:
    (has, full), (a, b, x) = sums, entries
    return has + a * (x * scale), full + b * (x * scale)


@device_function
def _keep_sums(partials: Array, row: int, sums: tuple[float, float]) -> None:
    keep_sum(partials, row, sums[0])
    keep_sum(partials, row + 1, sums[1])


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
    for i in range(thread_index(), out.size, 2 * grid_size()):
        j = partner(i, out.size)
        a, b, x = _entries(vector, target, probe, i)
        c, d, z = _entries(vector, target, probe, j)
        out[i] = a if theta == 1 else theta * a + (1 - theta) * b
        out[j] = c if theta == 1 else theta * c + (1 - theta) * d
        if probe_copy.size:
            probe_copy[i], probe_copy[j] = x, z
