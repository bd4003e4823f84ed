"""The vector work of a line search, one pass for each call."""

from __future__ import annotations

import math

import numpy as np
from numba import prange

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel, share, thread_count, threaded_kernel
from fastopt_kernels.cpu.sums import dot

_BLOCK = 1024  # Elements that stay in the first-level cache from one loop over them to the next.
_THREADED_FROM = 1 << 16


def trial_point(x: Array, direction: Array, step: float, kept: Array, lent: Array) -> Array:
    threads = thread_count(x.size, _THREADED_FROM)
    if threads > 1:
        return np.array([_move_threaded(x, direction, step, kept, lent, threads)])
    return np.array([_move(x, direction, step, kept, lent)])


def measure_gradient(gradient: Array, direction: Array, kept: Array | None) -> Array:
    blocks = -(-gradient.size // _BLOCK)
    partials = np.empty((2, blocks))
    if kept is None:
        kept = direction[:0]  # An empty array spares a second compilation.
    threads = thread_count(gradient.size, _THREADED_FROM)
    if threads > 1:
        _measure_threaded(gradient, direction, kept, partials, threads)
    else:
        _measure(gradient, direction, kept, partials, 0, blocks)
    summary = np.empty(2)
    _summarise(partials, summary)
    return summary


def curvature_pair(new_x: Array, new_gradient: Array, x: Array, gradient: Array) -> None:
    threads = thread_count(x.size, _THREADED_FROM)
    if threads > 1:
        _subtract_threaded(new_x, new_gradient, x, gradient, threads)
    else:
        _subtract(new_x, new_gradient, x, gradient)


@kernel
def _move(x: Array, direction: Array, step: float, kept: Array, lent: Array) -> float:
    non_finite = 0
    for i in range(x.size):
        value = x.dtype.type(x[i] - step * direction[i])
        kept[i] = value
        lent[i] = value
        non_finite += not math.isfinite(value)
    return float(non_finite)


@threaded_kernel
def _move_threaded(
    x: Array, direction: Array, step: float, kept: Array, lent: Array, threads: int
) -> float:
    non_finite = 0.0
    for thread in prange(threads):
        i, j = share(x.size, np.int64(thread), threads)
        non_finite += _move(x[i:j], direction[i:j], step, kept[i:j], lent[i:j])
    return non_finite


@kernel
def _largest_magnitude(values: Array) -> float:
    """Magnitudes sort as their bits do, with NaN on top, and an integer maximum vectorises."""
    largest = 0
    for i in range(values.size):
        largest = max(largest, int(np.float64(abs(values[i])).view(np.int64)))
    return float(np.int64(largest).view(np.float64))


@kernel
def _measure(
    gradient: Array, direction: Array, kept: Array, partials: Array, first: int, end: int
) -> None:
    for block in range(first, end):
        start, stop = block * _BLOCK, (block + 1) * _BLOCK
        source, copy = gradient[start:stop], kept[start:stop]
        partials[0, block] = dot(source, direction[start:stop])
        partials[1, block] = _largest_magnitude(source)
        for i in range(copy.size):
            copy[i] = source[i]


@threaded_kernel
def _measure_threaded(
    gradient: Array, direction: Array, kept: Array, partials: Array, threads: int
) -> None:
    for thread in prange(threads):
        first, end = share(partials.shape[1], np.int64(thread), threads)
        _measure(gradient, direction, kept, partials, first, end)


@kernel
def _summarise(partials: Array, summary: Array) -> None:
    summary[0] = partials[0].sum()
    summary[1] = _largest_magnitude(partials[1])


@kernel
def _subtract(new_x: Array, new_gradient: Array, x: Array, gradient: Array) -> None:
    for i in range(x.size):
        x[i] = new_x[i] - x[i]
        gradient[i] = new_gradient[i] - gradient[i]


@threaded_kernel
def _subtract_threaded(
    new_x: Array, new_gradient: Array, x: Array, gradient: Array, threads: int
) -> None:
    for thread in prange(threads):
        i, j = share(x.size, np.int64(thread), threads)
        _subtract(new_x[i:j], new_gradient[i:j], x[i:j], gradient[i:j])
