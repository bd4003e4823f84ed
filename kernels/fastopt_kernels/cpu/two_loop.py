"""The two-loop recursion, with each vector update fused into the next dot product.

For m pairs there are 2m + 1 sweeps over a float64 vector q. Each sets
q ← keep · (q + weight · row), and then multiplies q by another row. The first m sweeps also measure
the pairs, newest first. Between sweeps, `_advance` turns the sums into the next weight.
"""

from __future__ import annotations

import math

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.pairs import column_totals
from fastopt_kernels.cpu.runtime import kernel, summing_kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.formulas.two_loop import automatic_gamma, is_usable
from fastopt_kernels.interface.two_loop import AUTOMATIC

_BLOCK = 2048
_THREADED_FROM = 1 << 14
# The entries of `notes`, the recursion's scalars. After these come each pair's ρ and α.
_WEIGHT, _KEEP, _GAMMA, _PAIRS = range(4)

register_jitable(is_usable)
register_jitable(automatic_gamma)


def lbfgs_hv(S: Array, Y: Array, v: Array, gamma: float) -> Array:
    m, n = S.shape
    q, partials = v.astype("float64"), np.empty((-(-n // _BLOCK), 4))
    notes = np.zeros(_PAIRS + 2 * m)
    notes[_KEEP] = 1
    _recurse(S, Y, q, notes, partials, gamma, thread_count(n, _THREADED_FROM))
    with np.errstate(all="ignore"):
        return q.astype(v.dtype, copy=False)


@kernel
def _recurse(
    S: Array, Y: Array, q: Array, notes: Array, partials: Array, gamma: float, threads: int
) -> None:
    m = len(S)
    for step in range(2 * m + 1):
        parallel_for(threads, len(partials), _sweep, (S, Y, q, notes, partials, step))
        if step < 2 * m:
            sums = column_totals(partials)
            _advance(notes, step, m, gamma, sums[0], sums[1], sums[2], sums[3])


@summing_kernel
def _sweep(
    S: Array,
    Y: Array,
    q: Array,
    notes: Array,
    partials: Array,
    step: int,
    first_block: int,
    end_block: int,
) -> None:
    added, probe, partner = _rows_of(S, Y, step)
    weight, keep = notes[_WEIGHT], notes[_KEEP]
    for block in range(first_block, end_block):
        along = sy = ss = yy = 0.0
        for i in range(uint64(block * _BLOCK), uint64(min(q.size, (block + 1) * _BLOCK))):
            value = keep * (q[i] + weight * added[i])
            s, y = float(np.float64(probe[i])), float(np.float64(partner[i]))
            q[i] = value
            along += s * value
            sy += s * y
            ss += s * s
            yy += y * y
        partials[block, 0], partials[block, 1] = along, sy
        partials[block, 2], partials[block, 3] = ss, yy


@kernel
def _advance(
    notes: Array, step: int, m: int, gamma: float, along: float, sy: float, ss: float, yy: float
) -> None:
    """Note what the sweep after `step` must do. An unusable pair turns all of q into NaN."""
    if step == 0:
        notes[_GAMMA] = automatic_gamma(sy, yy) if gamma == AUTOMATIC else gamma
    if step < m:
        at = _PAIRS + 2 * (m - 1 - step)
        usable = is_usable(sy, ss, yy)
        notes[at] = 1 / sy if usable else math.nan
        notes[at + 1] = along / sy if usable else math.nan
        notes[_WEIGHT] = -notes[at + 1]
    else:
        at = _PAIRS + 2 * (step - m)
        notes[_WEIGHT] = notes[at + 1] - notes[at] * along
    notes[_KEEP] = notes[_GAMMA] if step == m - 1 else 1.0


@kernel
def _rows_of(S: Array, Y: Array, step: int) -> tuple[Array, Array, Array]:
    """The row that a sweep adds to q, the row that it multiplies q by, and that row's partner."""
    m = len(S)
    if step < m:
        return Y[min(m - step, m - 1)], S[m - 1 - step], Y[m - 1 - step]
    added = Y[0] if step == m else S[step - m - 1]
    probe = Y[step - m] if step < 2 * m else added
    return added, probe, probe
