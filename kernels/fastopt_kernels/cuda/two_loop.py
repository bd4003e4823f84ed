"""The two-loop recursion on a batch of pairs at a time, in six launches a batch and no host wait.

Within a batch, each loop is a triangular solve with R[i, j] = sᵢ·yⱼ, between two passes over its
rows. Batches keep the cost of forming R to O(mn).
"""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.lbfgs import combine, project
from fastopt_kernels.cuda.reduction import new_partials, sum_rows
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    cuda,
    device_function,
    float64_kernel,
    launch,
    streaming,
)
from fastopt_kernels.formulas import two_loop as formulas
from fastopt_kernels.interface.two_loop import AUTOMATIC

_BATCH = 14  # The most pairs for which a block has a thread for each of their notes.
# A pair's notes are its row of R, and then these. s·q gives way to α.
_ALPHA, _SS, _YY, _NOTES = range(_BATCH, _BATCH + 4)
_COLUMNS = BLOCK // 2
_TILE = (2 * _BATCH + 1, _COLUMNS + 1)  # S, Y and q, padded so that the rows start in other banks.

_is_usable = device_function(formulas.is_usable)
_automatic_gamma = device_function(formulas.automatic_gamma)


def lbfgs_hv(S: Array, Y: Array, v: Array, gamma: float) -> Array:
    xp, (m, n) = device_module(), S.shape
    out, notes, weights = xp.empty(n, v.dtype), xp.empty(m * _NOTES), xp.empty(_BATCH + 1)
    q = out if v.dtype == np.float64 else xp.empty(n)
    partials = new_partials(n, max(m, _BATCH * _NOTES))
    batches = [(first, min(first + _BATCH, m)) for first in range(0, m, _BATCH)]
    for first, end in reversed(batches):
        source = v if end == m else q
        launch(_measure, partials.shape[1], S, Y, first, end, source, partials)
        launch(_solve_backwards, 1, first, end, partials, notes, weights)
        combine(Y, first, end, weights, source, q)
    for first, end in batches:
        project(Y, first, end, q, partials)
        launch(_solve_forwards, 1, first, end, gamma, partials, notes, weights)
        combine(S, first, end, weights, q, out if end == m else q)
    return out


@streaming
@float64_kernel
def _measure(S: Array, Y: Array, first: int, end: int, q: Array, partials: Array) -> None:
    """Partials of a batch's notes. The block loads a tile, and each thread takes one product."""
    tile = cuda.shared.array(_TILE, np.float64)
    thread, last = cuda.threadIdx.x, end - first - 1
    lane, rows = thread % _COLUMNS, S if thread < _COLUMNS else Y
    own_rows = tile[thread // _COLUMNS * _BATCH :]
    pair, note = thread // _NOTES, thread % _NOTES
    left, right = _operands(min(pair, last), note, last)
    total = 0.0
    for start in range(np.int64(cuda.blockIdx.x) * _COLUMNS, q.size, cuda.gridDim.x * _COLUMNS):
        i = start + lane
        if i < q.size:
            if thread < _COLUMNS:
                tile[2 * _BATCH, lane] = q[i]
            for r0 in range(0, last + 1, 4):
                r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
                own_rows[r0, lane], own_rows[r1, lane], own_rows[r2, lane], own_rows[r3, lane] = (
                    rows[first + r0, i],
                    rows[first + r1, i],
                    rows[first + r2, i],
                    rows[first + r3, i],
                )
        cuda.syncthreads()
        for column in range(min(_COLUMNS, q.size - start) if pair <= last else 0):
            total += tile[left, column] * tile[right, column]
        cuda.syncthreads()
    if pair <= last:
        partials[thread, cuda.blockIdx.x] = total


@device_function
def _operands(pair: int, note: int, last: int) -> tuple[int, int]:
    """The two rows of a tile whose dot product is this note."""
    if note == _YY:
        return _BATCH + pair, _BATCH + pair
    if note == _SS:
        return pair, pair
    return pair, 2 * _BATCH if note == _ALPHA else _BATCH + min(note, last)


@float64_kernel
def _solve_backwards(first: int, end: int, partials: Array, notes: Array, weights: Array) -> None:
    """The first loop, α = R⁻¹ S q. An unusable pair's is NaN, which then reaches all of q."""
    own = notes[first * _NOTES : end * _NOTES]
    sum_rows(partials, own)
    if cuda.threadIdx.x == 0:
        weights[0] = 1.0
        for i in range(end - first - 1, -1, -1):
            pair = own[i * _NOTES :]
            along = pair[_ALPHA]
            for j in range(i + 1, end - first):
                along += pair[j] * weights[1 + j]
            usable = _is_usable(pair[i], pair[_SS], pair[_YY])
            pair[_ALPHA] = along / pair[i] if usable else math.nan
            weights[1 + i] = -pair[_ALPHA]


@float64_kernel
def _solve_forwards(
    first: int, end: int, gamma: float, partials: Array, notes: Array, weights: Array
) -> None:
    """The second loop. Its oldest batch also multiplies q by γ."""
    sum_rows(partials[first:end], weights[1 : 1 + end - first])
    if cuda.threadIdx.x == 0:
        if gamma == AUTOMATIC:
            newest = notes.size // _NOTES - 1
            pair = notes[newest * _NOTES :]
            gamma = _automatic_gamma(pair[newest % _BATCH], pair[_YY])
        weights[0] = 1.0 if first else gamma
        own = notes[first * _NOTES :]
        for i in range(end - first):
            along = weights[0] * weights[1 + i]
            for j in range(i):
                along += own[j * _NOTES + i] * weights[1 + j]
            weights[1 + i] = own[i * _NOTES + _ALPHA] - along / own[i * _NOTES + i]
