"""The vector work of a line search, one pass for each call."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import (
    block_max,
    block_sum,
    finish_sums,
    larger,
    max_of,
    new_partials,
    sum_of,
)
from fastopt_kernels.cuda.runtime import (
    blocks_for,
    cuda,
    device_function,
    float64_kernel,
    grid_size,
    launch,
    streaming,
    thread_index,
)


def trial_point(
    x: Array, direction: Array, step: float, gradient: Array, out: Array
) -> tuple[float, bool]:
    partials = new_partials(x.size, 2)
    launch(_place, partials.shape[-1], x, direction, step, gradient, out, partials)
    dot, non_finite = finish_sums(partials).get().tolist()
    return dot, non_finite > 0


def measure_gradient(gradient: Array, direction: Array) -> tuple[float, float]:
    partials = new_partials(gradient.size, 2)
    launch(_measure, partials.shape[-1], gradient, direction, partials)
    summary = device_module().empty(2, np.float64)
    launch(_summarise, 1, partials, summary)
    dot, largest = summary.get().tolist()
    return dot, largest


def take_step(
    x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array
) -> None:
    launch(_move, blocks_for(x.size), x, direction, step, gradient, new, y)


@device_function
def along(origin: float, heading: float, step: float) -> float:
    """One expression for every kernel, so that the compiler contracts it alike."""
    return np.float64(origin) - step * np.float64(heading)


@device_function
def _partner(i: int, size: int) -> tuple[int, bool]:
    """A second element to load with element i, and whether there is one. If not, it is i again."""
    j = i + grid_size()
    return j if j < size else i, j < size


@streaming
@float64_kernel
def _place(
    x: Array, direction: Array, step: float, gradient: Array, out: Array, partials: Array
) -> None:
    dot, non_finite = 0.0, 0.0
    for i in range(thread_index(), x.size, 2 * grid_size()):
        j, counts_j = _partner(i, x.size)
        d_i, d_j, g_i, g_j = direction[i], direction[j], gradient[i], gradient[j]
        x_i, x_j = x.dtype.type(along(x[i], d_i, step)), x.dtype.type(along(x[j], d_j, step))
        out[i], out[j] = x_i, x_j
        dot += np.float64(g_i) * np.float64(d_i)
        dot += np.float64(g_j) * np.float64(d_j) if counts_j else 0.0
        if not (math.isfinite(x_i) & math.isfinite(x_j)):
            non_finite += 1.0
    dot, non_finite = block_sum(dot), block_sum(non_finite)
    if cuda.threadIdx.x == 0:
        partials[0, cuda.blockIdx.x] = dot
        partials[1, cuda.blockIdx.x] = non_finite


@streaming
@float64_kernel
def _measure(gradient: Array, direction: Array, partials: Array) -> None:
    dot, largest = 0.0, 0.0
    for i in range(thread_index(), gradient.size, 2 * grid_size()):
        j, counts_j = _partner(i, gradient.size)
        g_i, g_j = np.float64(gradient[i]), np.float64(gradient[j])
        along_j = g_j * np.float64(direction[j])
        dot += g_i * np.float64(direction[i])
        dot += along_j if counts_j else 0.0
        largest = larger(largest, larger(abs(g_i), abs(g_j)))
    dot, largest = block_sum(dot), block_max(largest)
    if cuda.threadIdx.x == 0:
        partials[0, cuda.blockIdx.x] = dot
        partials[1, cuda.blockIdx.x] = largest


@float64_kernel
def _summarise(partials: Array, summary: Array) -> None:
    dot, largest = sum_of(partials[0]), max_of(partials[1])
    if cuda.threadIdx.x == 0:
        summary[0] = dot
        summary[1] = largest


@streaming
@float64_kernel
def _move(x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array) -> None:
    for i in range(thread_index(), x.size, grid_size()):
        old_x, new_gradient = x[i], new[i]
        new_x = x.dtype.type(along(old_x, direction[i], step))
        direction[i], y[i] = new_x - old_x, new_gradient - gradient[i]
        x[i], gradient[i] = new_x, new_gradient
