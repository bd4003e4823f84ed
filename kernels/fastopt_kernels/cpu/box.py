"""The vector work of a line search in a box, one pass for each call."""

from __future__ import annotations

import numpy as np
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.line import BLOCK, THREADED_FROM, largest_magnitude
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.sums import dot, total
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.formulas.box import clipped, is_held
from fastopt_kernels.interface.box import ClippedPath

register_jitable(clipped)
register_jitable(is_held)


def clipped_point(path: ClippedPath, gradient: Array, out: Array) -> tuple[float, float, float]:
    threads = thread_count(path.x.size, THREADED_FROM)
    return _clipped_point((*path, gradient, out), threads)  # type: ignore[no-any-return]


def measure_projected(path: ClippedPath, new: Array) -> tuple[float, float, float]:
    threads = thread_count(path.x.size, THREADED_FROM)
    return _measure_projected((*path, new), threads)  # type: ignore[no-any-return]


def take_clipped_step(
    path: ClippedPath, gradient: Array, new: Array, y: Array, projected: Array
) -> None:
    arguments = (*path, gradient, new, y, projected)
    _take_clipped_step(arguments, thread_count(path.x.size, THREADED_FROM))


@kernel
def _clipped_point(arguments: tuple[Array, ...], threads: int) -> tuple[float, float, float]:
    partials = np.empty((3, -(-arguments[0].size // BLOCK)))
    parallel_for(threads, partials.shape[1], _place, (*arguments, partials))
    return total(partials[0]), total(partials[1]), largest_magnitude(partials[2])


@kernel
def _place(
    x: Array,
    direction: Array,
    step: float,
    lower: Array,
    upper: Array,
    gradient: Array,
    out: Array,
    partials: Array,
    first: int,
    end: int,
) -> None:
    moves, rates = np.empty(BLOCK), np.empty(BLOCK)
    for block in range(first, end):
        span = slice(block * BLOCK, (block + 1) * BLOCK)
        origin, heading, low, high = x[span], direction[span], lower[span], upper[span]
        g, point, size = gradient[span], out[span], origin.size
        for i in range(size):
            held = is_held(origin[i], g[i], low[i], high[i])
            held |= is_held(origin[i], heading[i], low[i], high[i])
            heading[i] = x.dtype.type(0) if held else heading[i]
        for i in range(size):
            point[i] = clipped(x.dtype.type(origin[i] - step * heading[i]), low[i], high[i])
        for i in range(size):
            start, below, above = np.float64(origin[i]), low[i], high[i]
            rate = heading[i] / (start - (below if heading[i] > 0 else above))
            moves[i], rates[i] = point[i] - start, rate if heading[i] != 0 else 0.0
        partials[0, block], partials[1, block] = dot(g, heading), dot(g, moves)
        partials[2, block] = largest_magnitude(rates[:size])


@kernel
def _measure_projected(arguments: tuple[Array, ...], threads: int) -> tuple[float, float, float]:
    partials = np.empty((3, -(-arguments[0].size // BLOCK)))
    parallel_for(threads, partials.shape[1], _measure, (*arguments, partials))
    return total(partials[0]), total(partials[1]), largest_magnitude(partials[2])


@kernel
def _measure(
    x: Array,
    direction: Array,
    step: float,
    lower: Array,
    upper: Array,
    new: Array,
    partials: Array,
    first: int,
    end: int,
) -> None:
    tangent, moves, projected = np.empty(BLOCK), np.empty(BLOCK), np.empty(BLOCK)
    for block in range(first, end):
        span = slice(block * BLOCK, (block + 1) * BLOCK)
        origin, heading, low, high, g = (
            x[span],
            direction[span],
            lower[span],
            upper[span],
            new[span],
        )
        for i in range(g.size):
            d_i, g_i, below, above = heading[i], g[i], low[i], high[i]
            point = clipped(x.dtype.type(origin[i] - step * d_i), below, above)
            moves[i] = point - np.float64(origin[i])
            tangent[i] = 0.0 if is_held(point, d_i, below, above) else d_i
            projected[i] = 0.0 if is_held(point, g_i, below, above) else g_i
        partials[0, block], partials[1, block] = dot(g, tangent), dot(g, moves)
        partials[2, block] = largest_magnitude(projected[: g.size])


@kernel
def _take_clipped_step(arguments: tuple[Array, ...], threads: int) -> None:
    parallel_for(threads, -(-arguments[0].size // BLOCK), _move, arguments)


@kernel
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
    first: int,
    end: int,
) -> None:
    """Each loop writes few arrays, since one that wrote them all would not vectorise."""
    zero = x.dtype.type(0)
    for block in range(first, end):
        span = slice(block * BLOCK, (block + 1) * BLOCK)
        point, heading, low, high = x[span], direction[span], lower[span], upper[span]
        g, new_g, change, free_g = gradient[span], new[span], y[span], projected[span]
        for i in range(g.size):
            difference = new_g[i] - g[i]
            change[i] = zero if is_held(point[i], heading[i], low[i], high[i]) else difference
        for i in range(g.size):
            moved = clipped(x.dtype.type(point[i] - step * heading[i]), low[i], high[i])
            point[i], heading[i] = moved, moved - point[i]
        for i in range(g.size):
            g_i = new_g[i]
            g[i], free_g[i] = g_i, zero if is_held(point[i], g_i, low[i], high[i]) else g_i
