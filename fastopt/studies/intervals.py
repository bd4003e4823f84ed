"""Estimates that come with a 95% confidence interval."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastopt_kernels.arrays import Array


class Interval(NamedTuple):
    """An estimate and the ends of its 95% confidence interval. What cannot be known is NaN."""

    value: float
    low: float
    high: float

    def times(self, factor: float) -> Interval:
        """The interval of a positive multiple."""
        return Interval(self.value * factor, self.low * factor, self.high * factor)


UNKNOWN = Interval(math.nan, math.nan, math.nan)


class LeafVariances(NamedTuple):
    """One leaf of a tree.

    Attributes:
        mean_variance: The variance of a component, averaged over the leaf's components.
        size: How many components it has.
    """

    mean_variance: Interval
    size: int


class PartVariances(NamedTuple):
    """The two variances of one named part of a gradient."""

    mean_variance: Interval
    norm_variance: Interval


class Curve(NamedTuple):
    """A quantity against steps: its value, and a 95% band for each point."""

    steps: Array
    value: Array
    low: Array
    high: Array

    @classmethod
    def of(cls, steps: Array, intervals: Sequence[Interval]) -> Curve:
        return cls(steps, *np.array(intervals).T.copy())
