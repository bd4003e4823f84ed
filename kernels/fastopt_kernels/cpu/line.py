"""The vector work of a line search, one pass for each call."""

from __future__ import annotations

import math

import numpy as np
from numba import prange

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel, share, thread_count, threaded_kernel
from fastopt_kernels.cpu.sums import dot, total

_BLOCK = 1024  # Elements that stay in the first-level cache from one loop over them to the next.
_THREADED_FROM = 1 << 16


def trial_point(x: Array, direction: Array, step: float, gradient: Array, out: Array) -> Array:
    partials = np.empty((2, -(-x.size // _BLOCK)))
    threads = thread_count(x.size, _THREADED_FROM)
    if threads > 1:
        _place_threaded(x, direction, step, gradient, out, partials, threads)
    else:
        _place(x, direction, step, gradient, out, partials, 0, partials.shape[1])
    return _summarise(partials, False)


def measure_gradient(gradient: Array, direction: Array) -> Array:
    partials = np.empty((2, -(-gradient.size // _BLOCK)))
    threads = thread_count(gradient.size, _THREADED_FROM)
    if threads > 1:
        _measure_threaded(gradient, direction, partials, threads)
    else:
        _measure(gradient, direction, partials, 0, partials.shape[1])
    return _summarise(partials, True)


def take_step(
    x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array
) -> None:
    threads = thread_count(x.size, _THREADED_FROM)
    if threads > 1:
        _move_threaded(x, direction, step, gradient, new, y, threads)
    else:
        _move(x, direction, step, gradient, new, y)


@kernel
def _place(
    x: Array,
    direction: Array,
    step: float,
    gradient: Array,
    out: Array,
    partials: Array,
    first: int,
    end: int,
) -> None:
    for block in range(first, end):
        span = slice(block * _BLOCK, (block + 1) * _BLOCK)
        origin, heading, point = x[span], direction[span], out[span]
        non_finite = 0
        for i in range(point.size):
            point[i] = origin[i] - step * heading[i]
            non_finite += not math.isfinite(point[i])
        partials[0, block], partials[1, block] = dot(gradient[span], heading), non_finite


@threaded_kernel
def _place_threaded(
    x: Array,
    direction: Array,
    step: float,
    gradient: Array,
    out: Array,
    partials: Array,
    threads: int,
) -> None:
    for thread in prange(threads):
        first, end = share(partials.shape[1], np.int64(thread), threads)
        _place(x, direction, step, gradient, out, partials, first, end)


@kernel
def _largest_magnitude(values: Array) -> float:
    """Magnitudes sort as their bits do, with NaN on top, and an integer maximum vectorises."""
    largest = 0
    for i in range(values.size):
        largest = max(largest, int(np.float64(abs(values[i])).view(np.int64)))
    return float(np.int64(largest).view(np.float64))


@kernel
def _measure(gradient: Array, direction: Array, partials: Array, first: int, end: int) -> None:
    for block in range(first, end):
        span = slice(block * _BLOCK, (block + 1) * _BLOCK)
        partials[0, block] = dot(gradient[span], direction[span])
        partials[1, block] = _largest_magnitude(gradient[span])


@threaded_kernel
def _measure_threaded(gradient: Array, direction: Array, partials: Array, threads: int) -> None:
    for thread in prange(threads):
        first, end = share(partials.shape[1], np.int64(thread), threads)
        _measure(gradient, direction, partials, first, end)


@kernel
def _summarise(partials: Array, maximum: bool) -> Array:
    """The sum of the first row, and the sum or the maximum of the second."""
    summary = np.empty(2)
    summary[0] = total(partials[0])
    summary[1] = _largest_magnitude(partials[1]) if maximum else total(partials[1])
    return summary


@kernel
def _move(x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array) -> None:
    for i in range(x.size):
        new_x = x.dtype.type(x[i] - step * direction[i])
        x[i], direction[i] = new_x, new_x - x[i]
    for i in range(x.size):
        gradient[i], y[i] = new[i], new[i] - gradient[i]


@threaded_kernel
def _move_threaded(
    x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array, threads: int
) -> None:
    for thread in prange(threads):
        i, j = share(x.size, np.int64(thread), threads)
        _move(x[i:j], direction[i:j], step, gradient[i:j], new[i:j], y[i:j])
