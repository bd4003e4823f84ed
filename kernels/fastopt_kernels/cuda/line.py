"""The vector work of a line search, one pass for each call."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.cuda.reduction import (
    fetch_sums_and_max,
    keep_max,
    keep_sum,
    larger,
    new_partials,
)
from fastopt_kernels.cuda.runtime import (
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


def trial_point(
    x: Array, direction: Array, step: float, gradient: Array, out: Array
) -> tuple[float, bool]:
    partials = new_partials(x.size, 2)
    launch(_place, partials.shape[1], x, direction, step, gradient, out, partials)
    dot, non_finite = fetch_sums_and_max(partials)
    return dot, non_finite > 0


def measure_gradient(gradient: Array, direction: Array) -> tuple[float, float]:
    partials = new_partials(gradient.size, 2)
    launch(_measure, partials.shape[1], gradient, direction, partials)
    dot, largest = fetch_sums_and_max(partials)
    return dot, largest


def take_step(
    x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array
) -> None:
    launch(_move, blocks_for(x.size), x, direction, step, gradient, new, y)


@device_function
def along(origin: float, heading: float, step: float) -> float:
    """origin - step · heading. Fused by hand, it has the same bits in every kernel."""
    return type(origin)(cuda.fma(-step, np.float64(heading), np.float64(origin)))


@streaming
@float64_kernel
def _place(
    x: Array, direction: Array, step: float, gradient: Array, out: Array, partials: Array
) -> None:
    dot, non_finite = 0.0, 0.0
    for i in range(thread_index(), x.size, 2 * grid_size()):
        j = partner(i, x.size)
        d_i, d_j, g_i, g_j = direction[i], direction[j], gradient[i], gradient[j]
        x_i, x_j = along(x[i], d_i, step), along(x[j], d_j, step)
        out[i], out[j] = x_i, x_j
        dot += np.float64(g_i) * np.float64(d_i)
        dot += np.float64(g_j) * np.float64(d_j) if j != i else 0.0
        if not (math.isfinite(x_i) & math.isfinite(x_j)):
            non_finite = 1.0
    keep_sum(partials, 0, dot)
    keep_max(partials, 1, non_finite)


@streaming
@float64_kernel
def _measure(gradient: Array, direction: Array, partials: Array) -> None:
    dot, largest = 0.0, 0.0
    for i in range(thread_index(), gradient.size, 2 * grid_size()):
        j = partner(i, gradient.size)
        g_i, g_j = np.float64(gradient[i]), np.float64(gradient[j])
        along_j = g_j * np.float64(direction[j])
        dot += g_i * np.float64(direction[i])
        dot += along_j if j != i else 0.0
        largest = larger(largest, larger(abs(g_i), abs(g_j)))
    keep_sum(partials, 0, dot)
    keep_max(partials, 1, largest)


@streaming
@float64_kernel
def _move(x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array) -> None:
    for i in range(thread_index(), x.size, grid_size()):
        old_x, new_gradient = x[i], new[i]
        new_x = along(old_x, direction[i], step)
        direction[i], y[i] = new_x - old_x, new_gradient - gradient[i]
        x[i], gradient[i] = new_x, new_gradient
