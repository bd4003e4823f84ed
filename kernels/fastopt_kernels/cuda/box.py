"""The vector work of a line search in a box, one pass for each call."""

from __future__ import annotations

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.line import along
from fastopt_kernels.cuda.reduction import (
    block_max,
    block_sum,
    larger,
    max_of,
    new_partials,
    sum_of,
)
from fastopt_kernels.cuda.runtime import (
    Kernel,
    blocks_for,
    cuda,
    device_function,
    float64_kernel,
    grid_size,
    launch,
    streaming,
    thread_index,
)
from fastopt_kernels.formulas import box as formulas
from fastopt_kernels.interface.box import ClippedPath

_clipped = device_function(formulas.clipped)
_is_held = device_function(formulas.is_held)


def clipped_point(path: ClippedPath, gradient: Array, out: Array) -> tuple[float, float, float]:
    return _reduce(_place, path, gradient, out)


def measure_projected(path: ClippedPath, new: Array) -> tuple[float, float, float]:
    return _reduce(_measure, path, new)


def take_clipped_step(
    path: ClippedPath, gradient: Array, new: Array, y: Array, projected: Array
) -> None:
    launch(_move, blocks_for(path.x.size), *path, gradient, new, y, projected)


def _reduce(function: Kernel, path: ClippedPath, *vectors: Array) -> tuple[float, float, float]:
    """Launch a kernel that ends in `_keep`, and wait for its two sums and its maximum."""
    partials, summary = new_partials(path.x.size, 3), device_module().empty(3, np.float64)
    launch(function, partials.shape[-1], *path, *vectors, partials)
    launch(_summarise, 1, partials, summary)
    first, second, largest = summary.get().tolist()
    return first, second, largest


@device_function
def _keep(partials: Array, first: float, second: float, largest: float) -> None:
    first, second, largest = block_sum(first), block_sum(second), block_max(largest)
    if cuda.threadIdx.x == 0:
        partials[0, cuda.blockIdx.x] = first
        partials[1, cuda.blockIdx.x] = second
        partials[2, cuda.blockIdx.x] = largest


@float64_kernel
def _summarise(partials: Array, summary: Array) -> None:
    first, second, largest = sum_of(partials[0]), sum_of(partials[1]), max_of(partials[2])
    if cuda.threadIdx.x == 0:
        summary[0], summary[1], summary[2] = first, second, largest


@streaming
@float64_kernel
def _place(
    x: Array,
    direction: Array,
    step: float,
    lower: Array,
    upper: Array,
    gradient: Array,
    out: Array,
    partials: Array,
) -> None:
    ascent = change = rate = 0.0
    for i in range(thread_index(), x.size, grid_size()):
        origin, heading, low, high, g = x[i], direction[i], lower[i], upper[i], gradient[i]
        if _is_held(origin, g, low, high) | _is_held(origin, heading, low, high):
            heading = x.dtype.type(0)
        point = _clipped(x.dtype.type(along(origin, heading, step)), low, high)
        direction[i], out[i] = heading, point
        ascent += np.float64(g) * np.float64(heading)
        change += np.float64(g) * (np.float64(point) - np.float64(origin))
        if heading != 0:
            distance = np.float64(origin) - np.float64(low if heading > 0 else high)
            rate = larger(rate, abs(np.float64(heading) / distance))
    _keep(partials, ascent, change, rate)


@streaming
@float64_kernel
def _measure(
    x: Array, direction: Array, step: float, lower: Array, upper: Array, new: Array, partials: Array
) -> None:
    ascent = change = largest = 0.0
    for i in range(thread_index(), x.size, grid_size()):
        origin, heading, low, high, g = x[i], direction[i], lower[i], upper[i], np.float64(new[i])
        point = _clipped(x.dtype.type(along(origin, heading, step)), low, high)
        ascent += g * (0.0 if _is_held(point, heading, low, high) else np.float64(heading))
        change += g * (np.float64(point) - np.float64(origin))
        largest = larger(largest, 0.0 if _is_held(point, g, low, high) else abs(g))
    _keep(partials, ascent, change, largest)


@streaming
@float64_kernel
def _move(
    x: Array,
    direction: Array,
    step: float,
    lower: Array,
    upper: Array,
    gradient: Array,
    new: Array,
    y: Array,
    projected: Array,
) -> None:
    zero = x.dtype.type(0)
    for i in range(thread_index(), x.size, grid_size()):
        origin, heading, low, high = x[i], direction[i], lower[i], upper[i]
        g, new_g = gradient[i], new[i]
        point = _clipped(x.dtype.type(along(origin, heading, step)), low, high)
        x[i], direction[i], gradient[i] = point, point - origin, new_g
        y[i] = zero if _is_held(origin, heading, low, high) else new_g - g
        projected[i] = zero if _is_held(point, new_g, low, high) else new_g
