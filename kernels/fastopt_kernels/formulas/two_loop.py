"""The scalar steps of the two-loop recursion, between its sweeps over the vectors."""

from __future__ import annotations

import math

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.two_loop import AUTOMATIC

# The entries of `notes`, the recursion's scalars. After these come each pair's ρ and α.
WEIGHT, KEEP, GAMMA, PAIRS = range(4)


def advance(
    notes: Array, step: int, m: int, gamma: float, along: float, sy: float, ss: float, yy: float
) -> None:
    """Note what the sweep after `step` must do. An unusable pair turns all of q into NaN."""
    if step == 0:
        ratio = sy / yy if yy > 0 else math.inf
        automatic = ratio if 0 < ratio < math.inf else math.nan
        notes[GAMMA] = automatic if gamma == AUTOMATIC else gamma
    if step < m:
        at = PAIRS + 2 * (m - 1 - step)
        usable = sy > 0 and math.isfinite(ss) and math.isfinite(yy) and math.isfinite(1 / sy)
        notes[at] = 1 / sy if usable else math.nan
        notes[at + 1] = along / sy if usable else math.nan
        notes[WEIGHT] = -notes[at + 1]
    else:
        at = PAIRS + 2 * (step - m)
        notes[WEIGHT] = notes[at + 1] - notes[at] * along
    notes[KEEP] = notes[GAMMA] if step == m - 1 else 1.0


def rows_of(S: Array, Y: Array, step: int) -> tuple[Array, Array, Array]:
    """The row that a sweep adds to q, the row that it multiplies q by, and that row's partner."""
    m = len(S)
    if step < m:
        return Y[min(m - step, m - 1)], S[m - 1 - step], Y[m - 1 - step]
    added = Y[0] if step == m else S[step - m - 1]
    probe = Y[step - m] if step < 2 * m else added
    return added, probe, probe
