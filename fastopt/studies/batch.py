"""What drawing hands to inference."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastopt.stochastic.drawing import Cost, Draw
from fastopt.stochastic.samples import Samples
from fastopt_kernels.arrays import Array, to_host


class Calls(NamedTuple):
    """How the samples of a request are drawn.

    Attributes:
        cuts: Those of the request.
        step_starts: If batched, the first row of each independent group that is drawn as a step is.
        step_rows: The rows in such a group.
    """

    cuts: tuple[int, ...]
    step_starts: Sequence[int] | None = None
    step_rows: int = 1


class Batch(NamedTuple):
    """One estimator's samples at one point, which are all finite, and what they cost.

    Attributes:
        calls: The rows in each call of a batched estimator. Rows of one call may be dependent.
        step_means: If batched, a row for each of some independent means of a step's samples. From
            `measure`, they are the means of the calls, but for a last one that was cut short.
    """

    samples: Samples
    cost: Cost
    calls: tuple[int, ...] = ()
    step_means: Array | None = None

    @classmethod
    def of(cls, draw: Draw, calls: Calls, count: int) -> Batch:
        """A draw's first `count` samples, as float64 NumPy arrays."""
        cuts, starts, width = calls
        total = _on_host(draw.samples.total)
        parts = {name: _on_host(part[:count]) for name, part in draw.samples.parts.items()}
        samples = Samples(total[:count], parts)
        if starts is None:
            return cls(samples, draw.cost)
        end = cuts[0] + count
        rows = tuple(min(stop, end) - start for start, stop in pairwise(cuts) if start < end)
        means = np.empty((len(starts), total.shape[1]))
        for mean, start in zip(means, starts, strict=True):
            np.add.reduce(total[start : start + width], out=mean)
        return cls(samples, draw.cost, rows, means / width)


def _on_host(rows: Array) -> Array:
    return to_host(rows).astype(np.float64, copy=False)
