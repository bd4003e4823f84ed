"""The vector work of a line search, one pass for each call."""

from __future__ import annotations

import math

import numpy as np
from numba import uint64

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.sums import dot, total
from fastopt_kernels.cpu.threads import parallel_for, thread_count

BLOCK = 1024  # Elements that stay in the first-level cache from one loop over them to the next.
THREADED_FROM = 1 << 16


def trial_point(
    x: Array, direction: Array, step: float, gradient: Array, out: Array
) -> tuple[float, bool]:
    threads = thread_count(x.size, THREADED_FROM)
    return _trial_point(x, direction, step, gradient, out, threads)  # type: ignore[no-any-return]


def measure_gradient(gradient: Array, direction: Array) -> tuple[float, float]:
    threads = thread_count(gradient.size, THREADED_FROM)
    return _measure_gradient(gradient, direction, threads)  # type: ignore[no-any-return]


def take_step(
    x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array
) -> None:
    _take_step(x, direction, step, gradient, new, y, thread_count(x.size, THREADED_FROM))


@kernel
def _trial_point(
    x: Array, direction: Array, step: float, grad: Array, out: Array, threads: int
) -> tuple[float, bool]:
    partials = np.empty((2, -(-x.size // BLOCK)))
    parallel_for(threads, partials.shape[1], _place, (x, direction, step, grad, out, partials))
    return total(partials[0]), total(partials[1]) > 0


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
        span = slice(block * BLOCK, (block + 1) * BLOCK)
        origin, heading, point = x[span], direction[span], out[span]
        non_finite = 0
        for i in range(point.size):
            point[i] = origin[i] - step * heading[i]
            non_finite += not math.isfinite(point[i])
        partials[0, block], partials[1, block] = dot(gradient[span], heading), non_finite


@kernel
def largest_magnitude(values: Array) -> float:
    """Magnitudes sort as their bits do, with NaN on top, and an integer maximum vectorises."""
    largest = 0
    for i in range(values.size):
        largest = max(largest, int(np.float64(abs(values[i])).view(np.int64)))
    return float(np.int64(largest).view(np.float64))


@kernel
def _measure_gradient(gradient: Array, direction: Array, threads: int) -> tuple[float, float]:
    partials = np.empty((2, -(-gradient.size // BLOCK)))
    parallel_for(threads, partials.shape[1], _measure, (gradient, direction, partials))
    return total(partials[0]), largest_magnitude(partials[1])


@kernel
def _measure(gradient: Array, direction: Array, partials: Array, first: int, end: int) -> None:
    for block in range(first, end):
        span = slice(block * BLOCK, (block + 1) * BLOCK)
        partials[0, block] = dot(gradient[span], direction[span])
        partials[1, block] = largest_magnitude(gradient[span])


@kernel
def _take_step(
    x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array, threads: int
) -> None:
    parallel_for(threads, x.size, _move, (x, direction, step, gradient, new, y))


@kernel
def _move(
    x: Array, direction: Array, step: float, grad: Array, new: Array, y: Array, first: int, end: int
) -> None:
    for i in range(uint64(first), uint64(end)):
        new_x = x.dtype.type(x[i] - step * direction[i])
        x[i], direction[i] = new_x, new_x - x[i]
    for i in range(uint64(first), uint64(end)):
        grad[i], y[i] = new[i], new[i] - grad[i]
