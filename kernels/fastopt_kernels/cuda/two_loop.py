"""The two-loop recursion, in the sweeps that `cpu.two_loop` describes, with no host wait."""

from __future__ import annotations

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import block_sum, new_partials, sum_of
from fastopt_kernels.cuda.runtime import (
    cuda,
    device_function,
    float64_kernel,
    grid_size,
    launch,
    thread_index,
)
from fastopt_kernels.formulas import two_loop as formulas
from fastopt_kernels.formulas.two_loop import KEEP, PAIRS, WEIGHT

_advance = device_function(formulas.advance)
_rows_of = device_function(formulas.rows_of)


def lbfgs_hv(S: Array, Y: Array, v: Array, gamma: float) -> Array:
    xp, (m, n) = device_module(), S.shape
    out, notes, partials = xp.empty(n, v.dtype), xp.empty(PAIRS + 2 * m), new_partials(n, 4)
    q = out if v.dtype == np.float64 else xp.empty(n)
    for step in range(2 * m + 1):
        launch(_sweep, partials.shape[1], S, Y, v, q, out, notes, partials, step)
        if step < 2 * m:
            launch(_finish_sweep, 1, notes, partials, step, m, gamma)
    return out


@float64_kernel
def _sweep(
    S: Array, Y: Array, v: Array, q: Array, out: Array, notes: Array, partials: Array, step: int
) -> None:
    added, probe, partner = _rows_of(S, Y, step)
    weight, keep = (notes[WEIGHT], notes[KEEP]) if step else (0.0, 1.0)
    along = sy = ss = yy = 0.0
    for i in range(thread_index(), q.size, grid_size()):
        value = q[i] if step else np.float64(v[i])
        s, y = np.float64(probe[i]), np.float64(partner[i])
        # The first sweep has no row to add, and so reads none.
        value = keep * (value + weight * added[i] if weight != 0 else value)
        if step == 2 * len(S):
            out[i] = value
        else:
            q[i] = value
        along += s * value
        sy += s * y
        ss += s * s
        yy += y * y
    along, sy, ss, yy = block_sum(along), block_sum(sy), block_sum(ss), block_sum(yy)
    if cuda.threadIdx.x == 0:
        block = cuda.blockIdx.x
        partials[0, block], partials[1, block] = along, sy
        partials[2, block], partials[3, block] = ss, yy


@float64_kernel
def _finish_sweep(notes: Array, partials: Array, step: int, m: int, gamma: float) -> None:
    along, sy = sum_of(partials[0]), sum_of(partials[1])
    ss, yy = sum_of(partials[2]), sum_of(partials[3])
    if cuda.threadIdx.x == 0:
        _advance(notes, step, m, gamma, along, sy, ss, yy)
