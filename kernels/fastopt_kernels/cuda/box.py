"""The vector work of a line search in a box, one pass for each call."""

from __future__ import annotations

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.cuda.line import along
from fastopt_kernels.cuda.reduction import (
    fetch_sums_and_max,
    keep_max,
    keep_sum,
    larger,
    new_partials,
)
from fastopt_kernels.cuda.runtime import (
    Kernel,
    blocks_for,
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
    launch(_move, blocks_for(path.x.size), path, gradient, new, y, projected)


def _reduce(function: Kernel, path: ClippedPath, *vectors: Array) -> tuple[float, float, float]:
    """Launch a kernel that keeps two sums and a maximum, and wait for them."""
    partials = new_partials(path.x.size, 3)
    launch(function, partials.shape[1], path, *vectors, partials)
    ascent, change, largest = fetch_sums_and_max(partials)
    return ascent, change, largest


@streaming
@float64_kernel
def _place(path: ClippedPath, gradient: Array, out: Array, partials: Array) -> None:
    x, direction, step, lower, upper = path
    ascent = change = rate = 0.0
    for i in range(thread_index(), x.size, grid_size()):
        origin, heading, low, high, g = x[i], direction[i], lower[i], upper[i], gradient[i]
        if _is_held(origin, g, low, high) | _is_held(origin, heading, low, high):
            heading = x.dtype.type(0)
        point = _clipped(along(origin, heading, step), low, high)
        direction[i], out[i] = heading, point
        ascent += np.float64(g) * np.float64(heading)
        change += np.float64(g) * (np.float64(point) - np.float64(origin))
        if heading != 0:
            distance = np.float64(origin) - np.float64(low if heading > 0 else high)
            rate = larger(rate, abs(np.float64(heading) / distance))
    keep_sum(partials, 0, ascent)
    keep_sum(partials, 1, change)
    keep_max(partials, 2, rate)


@streaming
@float64_kernel
def _measure(path: ClippedPath, new: Array, partials: Array) -> None:
    x, direction, step, lower, upper = path
    ascent = change = largest = 0.0
    for i in range(thread_index(), x.size, grid_size()):
        origin, heading, low, high, g = x[i], direction[i], lower[i], upper[i], np.float64(new[i])
        point = _clipped(along(origin, heading, step), low, high)
        ascent += g * (0.0 if _is_held(point, heading, low, high) else np.float64(heading))
        change += g * (np.float64(point) - np.float64(origin))
        largest = larger(largest, 0.0 if _is_held(point, g, low, high) else abs(g))
    keep_sum(partials, 0, ascent)
    keep_sum(partials, 1, change)
    keep_max(partials, 2, largest)


@streaming
@float64_kernel
def _move(path: ClippedPath, gradient: Array, new: Array, y: Array, projected: Array) -> None:
    x, direction, step, lower, upper = path
    zero = x.dtype.type(0)
    for i in range(thread_index(), x.size, grid_size()):
        origin, heading, low, high = x[i], direction[i], lower[i], upper[i]
        g, new_g = gradient[i], new[i]
        point = _clipped(along(origin, heading, step), low, high)
        x[i], direction[i], gradient[i] = point, point - origin, new_g
        y[i] = zero if _is_held(origin, heading, low, high) else new_g - g
        projected[i] = zero if _is_held(point, new_g, low, high) else new_g
