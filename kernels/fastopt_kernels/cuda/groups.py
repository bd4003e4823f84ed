"""Norms and projections over consecutive groups of a vector's elements.

A team of `width` neighbouring threads takes each group, so that long groups are read in order and
short ones leave few threads idle.
"""

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import NO_SQUARES, add_square, group_norm, root
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    blocks_for,
    cuda,
    device_function,
    float64_kernel,
    grid_size,
    launch,
    streaming,
    thread_index,
)
from fastopt_kernels.formulas import groups as formulas
from fastopt_kernels.interface.groups import Segments

_ITEMS_PER_THREAD = 4
_MOST_ITEMS_PER_THREAD = 1024  # Or the card would idle while one long run among short ones ends.
_shrinkage = device_function(formulas.shrinkage)


def group_norms(values: Array, groups: Segments) -> Array:
    norms = device_module().empty(groups.count, np.float64)
    blocks, width = teams_for(groups.count, groups.elements, groups.longest)
    launch(_norms, blocks, values, groups.starts, width, norms)
    return norms


def dual_step(dual: Array, ascent: Array, step: float, groups: Segments, radii: Array) -> Array:
    out = device_module().empty(dual.size, np.float64)
    if groups.longest == 1:
        launch(_clip, blocks_for(dual.size), dual, ascent, float(step), radii, out)
    else:
        blocks, width = teams_for(groups.count, groups.elements, groups.longest)
        launch(_project, blocks, dual, ascent, float(step), groups.starts, radii, width, out)
    return out


def teams_for(runs: int, elements: int, longest: int) -> tuple[int, int]:
    """The blocks to launch, and the threads in a team, for so many runs of so many elements."""
    busy_threads = max(
        1, elements // max(1, runs * _ITEMS_PER_THREAD), longest // _MOST_ITEMS_PER_THREAD
    )
    width = min(BLOCK, 1 << (busy_threads - 1).bit_length())
    return -(-runs * width // BLOCK), width


@device_function
def team_run(starts: Array, width: int) -> tuple[int, int, int]:
    """This thread's run, its first element in it, and the run's end. Spare teams get nothing."""
    run = thread_index() // width
    if run >= starts.size - 1:
        return run, 0, 0
    return run, starts[run] + (cuda.threadIdx.x & (width - 1)), starts[run + 1]


@streaming
@float64_kernel
def _norms(values: Array, starts: Array, width: int, norms: Array) -> None:
    group, first, end = team_run(starts, width)
    squares = NO_SQUARES
    for i in range(first, end, width):
        squares = add_square(squares, values[i])
    norm = group_norm(root(squares), width)
    if group < norms.size and cuda.threadIdx.x & (width - 1) == 0:
        norms[group] = norm


@streaming
@float64_kernel
def _project(
    dual: Array, ascent: Array, step: float, starts: Array, radii: Array, width: int, out: Array
) -> None:
    group, first, end = team_run(starts, width)
    squares = NO_SQUARES
    for i in range(first, end, width):
        squares = add_square(squares, dual[i] + step * ascent[i])
    norm = group_norm(root(squares), width)
    if first < end:
        factor = _shrinkage(norm, radii[group])
        for i in range(first, end, width):
            out[i] = (dual[i] + step * ascent[i]) * factor


@streaming
@float64_kernel
def _clip(dual: Array, ascent: Array, step: float, radii: Array, out: Array) -> None:
    for i in range(thread_index(), out.size, grid_size()):
        moved = dual[i] + step * ascent[i]
        out[i] = moved * _shrinkage(abs(moved), radii[i])
