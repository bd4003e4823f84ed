"""What drawing hands to inference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastopt.stochastic.drawing import Cost, Draw
from fastopt.stochastic.samples import Samples
from fastopt_kernels.arrays import Array, to_host


class Batch(NamedTuple):
    """One estimator's samples at one point, which are all finite, and what they cost.

    Attributes:
        step_means: If batched, a row for each of some independent means of `step_rows` samples.
            From `measure`, they are the means of the calls, but for a last one that was cut short.
    """

    samples: Samples
    cost: Cost
    step_means: Array | None
    step_rows: int

    @classmethod
    def of(cls, draw: Draw, count: int, step_starts: Sequence[int] | None, step_rows: int) -> Batch:
        """A draw's first `count` samples, as float64 NumPy arrays."""
        total, means = _on_host(draw.samples.total), None
        parts = {name: _on_host(part[:count]) for name, part in draw.samples.parts.items()}
        if step_starts is not None:
            means = np.empty((len(step_starts), total.shape[1]))
            for mean, start in zip(means, step_starts, strict=True):
                np.add.reduce(total[start : start + step_rows], out=mean)
            means /= step_rows
        return cls(Samples(total[:count], parts), draw.cost, means, step_rows)


def _on_host(rows: Array) -> Array:
    return to_host(rows).astype(np.float64, copy=False)
