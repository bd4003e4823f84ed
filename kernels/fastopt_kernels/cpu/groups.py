"""Norms and projections over consecutive groups of a vector's elements."""

import numpy as np
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.sums import euclidean_norm
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.formulas.groups import shrinkage
from fastopt_kernels.interface.groups import Segments

_THREADED_FROM = 1 << 16


register_jitable(shrinkage)


def group_norms(values: Array, groups: Segments) -> Array:
    if groups.longest <= 1:
        return np.abs(values)
    norms = np.empty(groups.count)
    _group_norms(values, groups.starts, norms, thread_count(values.size, _THREADED_FROM))
    return norms


def dual_step(dual: Array, ascent: Array, step: float, groups: Segments, radii: Array) -> Array:
    out = np.empty(dual.size)
    threads = thread_count(dual.size, _THREADED_FROM)
    _dual_step(dual, ascent, step, groups.starts, radii, out, threads)
    return out


@kernel
def _group_norms(values: Array, starts: Array, norms: Array, threads: int) -> None:
    parallel_for(threads, norms.size, _norms, (values, starts, norms))


@kernel
def _norms(values: Array, starts: Array, norms: Array, first: int, end: int) -> None:
    for group in range(first, end):
        norms[group] = euclidean_norm(values[starts[group] : starts[group + 1]])


@kernel
def _dual_step(
    dual: Array, ascent: Array, step: float, starts: Array, radii: Array, out: Array, threads: int
) -> None:
    parallel_for(threads, radii.size, _step, (dual, ascent, step, starts, radii, out))


@kernel
def _step(
    dual: Array,
    ascent: Array,
    step: float,
    starts: Array,
    radii: Array,
    out: Array,
    first: int,
    end: int,
) -> None:
    if radii.size == dual.size:  # Groups of one, as in the lasso: this loop vectorises.
        old, slope, bounds, new = dual[first:], ascent[first:], radii[first:], out[first:end]
        for i in range(new.size):
            moved = old[i] + step * slope[i]
            new[i] = moved * shrinkage(abs(moved), bounds[i])
        return
    for group in range(first, end):
        start, stop = starts[group], starts[group + 1]
        old, slope, new = dual[start:stop], ascent[start:stop], out[start:stop]
        for i in range(new.size):
            new[i] = old[i] + step * slope[i]
        factor = shrinkage(euclidean_norm(new), radii[group])
        for i in range(new.size):
            new[i] *= factor
