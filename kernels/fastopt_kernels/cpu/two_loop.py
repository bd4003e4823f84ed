"""The two-loop recursion, with each vector update fused into the next dot product.

For m pairs there are 2m + 1 sweeps over a float64 vector q. Each sets
q ← keep · (q + weight · row), and then multiplies q by another row. The first m sweeps also measure
the pairs, newest first. Between sweeps, `advance` turns the sums into the next weight.
"""

from __future__ import annotations

import numpy as np
from numba import uint64
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.pairs import column_totals
from fastopt_kernels.cpu.runtime import kernel, summing_kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.formulas.two_loop import KEEP, PAIRS, WEIGHT, advance, rows_of

_BLOCK = 2048
_THREADED_FROM = 1 << 14


register_jitable(advance)
register_jitable(rows_of)


def lbfgs_hv(S: Array, Y: Array, v: Array, gamma: float) -> Array:
    m, n = S.shape
    q, partials = v.astype("float64"), np.empty((-(-n // _BLOCK), 4))
    notes = np.zeros(PAIRS + 2 * m)
    notes[KEEP] = 1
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
            advance(notes, step, m, gamma, sums[0], sums[1], sums[2], sums[3])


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
    added, probe, partner = rows_of(S, Y, step)
    weight, keep = notes[WEIGHT], notes[KEEP]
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
