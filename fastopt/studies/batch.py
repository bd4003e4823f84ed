"""What drawing hands to inference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastopt.stochastic.drawing import Cost, Draw
from fastopt.stochastic.samples import Samples
from fastopt_kernels.arrays import Array, namespace


class Grouping(NamedTuple):
    """Which of a batched step's rows are independent of which. Those of one call may not be.

    Attributes:
        starts: The first row of the step's driving samples, and of each of their repeats.
        rows: How many rows each of those groups has.
        middle: A row at which a call begins, or 0 if there is only one call.
    """

    starts: Sequence[int]
    rows: int
    middle: int


class Batch(NamedTuple):
    """One estimator's samples at one point, on its device and all finite, and what they cost.

    Attributes:
        step_rows: If batched, the rows whose mean `step_variance` is about: a step's, or at one
            point a call's. Otherwise 0.
        step_means: Along a path, the mean of each group of the `Grouping`, if it has any.
        halves: The means of the rows before and after its middle, if it has one.
        first_is_apart: Whether the first sample had a call to itself. That is the usual middle,
            and needs no `halves`.
    """

    samples: Samples
    cost: Cost
    step_rows: int = 0
    step_means: Array | None = None
    halves: Array | None = None
    first_is_apart: bool = False

    @classmethod
    def of(cls, draw: Draw, count: int, grouping: Grouping | None) -> Batch:
        """A step's first `count` samples."""
        samples = draw.samples.first(count)
        if grouping is None:
            return cls(samples, draw.cost)
        (starts, rows, middle), total = grouping, draw.samples.total
        means = _means([total[start : start + rows] for start in starts]) if starts else None
        apart = middle == 1 < count
        halves = _means([total[:middle], total[middle:]]) if middle and not apart else None
        return cls(samples, draw.cost, rows, means, halves, apart)


def _means(groups: list[Array]) -> Array:
    means = namespace(groups[0]).empty((len(groups), groups[0].shape[1]))
    for index, rows in enumerate(groups):
        means[index] = rows[0] if len(rows) == 1 else rows.sum(0, np.float64) / len(rows)
    return means
