"""Estimates that come with a 95% confidence interval."""

from typing import NamedTuple

from fastopt_kernels.arrays import Array


class Interval(NamedTuple):
    """An estimate and the ends of its 95% confidence interval. What cannot be known is NaN."""

    value: float
    low: float
    high: float


class PartVariances(NamedTuple):
    """The two variances of one named part of a gradient."""

    mean_variance: Interval
    norm_variance: Interval


class Curve(NamedTuple):
    """A quantity against steps: its mean over the replicates, and a 95% band for each point."""

    steps: Array
    value: Array
    low: Array
    high: Array
