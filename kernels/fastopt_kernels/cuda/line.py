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
    float64_kernel,
    grid_size,
    kernel,
    launch,
    thread_index,
)


def trial_point(x: Array, direction: Array, step: float, kept: Array, lent: Array) -> Array:
    partials = new_partials(x.size, 1)
    launch(_move, partials.shape[-1], x, direction, step, kept, lent, partials)
    return finish_sums(partials)


def measure_gradient(gradient: Array, direction: Array, kept: Array | None) -> Array:
    partials = new_partials(gradient.size, 2)
    keep = kept is not None  # A flag spares a second compilation.
    copy = kept if keep else gradient
    launch(_measure, partials.shape[-1], gradient, direction, copy, keep, partials)
    summary = device_module().empty(2, np.float64)
    launch(_summarise, 1, partials, summary)
    return summary


def curvature_pair(new_x: Array, new_gradient: Array, x: Array, gradient: Array) -> None:
    launch(_subtract, blocks_for(x.size), new_x, new_gradient, x, gradient)


@float64_kernel
def _move(
    x: Array, direction: Array, step: float, kept: Array, lent: Array, partials: Array
) -> None:
    non_finite = 0.0
    for i in range(thread_index(), x.size, grid_size()):
        value = x.dtype.type(np.float64(x[i]) - step * np.float64(direction[i]))
        kept[i] = value
        lent[i] = value
        if not math.isfinite(value):
            non_finite += 1.0
    total = block_sum(non_finite)
    if cuda.threadIdx.x == 0:
        partials[0, cuda.blockIdx.x] = total


@float64_kernel
def _measure(gradient: Array, direction: Array, copy: Array, keep: bool, partials: Array) -> None:
    dot, largest = 0.0, 0.0
    for i in range(thread_index(), gradient.size, grid_size()):
        value = gradient[i]
        dot += np.float64(value) * np.float64(direction[i])
        largest = larger(largest, abs(np.float64(value)))
        if keep:
            copy[i] = value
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


@kernel
def _subtract(new_x: Array, new_gradient: Array, x: Array, gradient: Array) -> None:
    for i in range(thread_index(), x.size, grid_size()):
        x[i] = new_x[i] - x[i]
        gradient[i] = new_gradient[i] - gradient[i]
