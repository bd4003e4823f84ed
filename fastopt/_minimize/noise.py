"""How far the objective's values may be off, by rounding or otherwise."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np

from fastopt._intake import FLOATS
from fastopt._minimize.line_search import TrialStep

LEAST_NOISE = {dtype: float(np.finfo(dtype).eps) ** 0.75 for dtype in FLOATS}
"""The share of a value that is always taken for rounding error: its last quarter of digits."""

_STEEPER = 8  # A jump is so many times steeper than anything that could explain it.
_ALIKE = 100  # Noise has no jump that is so many times any other error seen.
_MARGIN = 4  # A few trials seldom show the largest error.
_FLOAT32_EPS = float(np.finfo("float32").eps)


def observed_noise(start: TrialStep, trials: Iterable[TrialStep]) -> float:
    """The noise shown by the trials of a search that came to nothing, or 0 if they show none.

    Such a search closes in on a spot where values contradict slopes. Three things cause that:

    - Noise. The value *jumps*: it changes between close trials by far more than their slopes say,
      and far faster than it does over the line as a whole.
    - A wrong gradient. The value then changes at one rate on every scale, which is no jump.
    - A cliff, such as a penalty outside the domain. That is one jump in values that are otherwise
      accurate, whereas noise has other jumps like it, or stretches that are wrongly flat.
    """
    line = sorted({start, *(trial for trial in trials if trial.is_finite)}, key=lambda t: t.step)
    jumps, other_errors = [], [_FLOAT32_EPS * abs(start.value)]
    for near, far in pairwise(line):
        if near.slope >= 0 or far.slope >= 0:
            continue
        width, change = far.step - near.step, abs(far.value - near.value)
        overall = min(abs(t.value - start.value) / t.step for t in line if t.step >= far.step)
        if not change:
            other_errors.append(width * -max(near.slope, far.slope))
        elif change > _STEEPER * width * max(-near.slope, -far.slope, overall):
            jumps.append(change)
    while jumps:
        largest = jumps.pop(jumps.index(max(jumps)))
        if largest <= _ALIKE * max(jumps + other_errors):
            return _MARGIN * largest
    return 0.0
