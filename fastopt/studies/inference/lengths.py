"""The squared length of a mean, ‖μ‖², with the sampling noise taken out.

The mean m of n vectors with covariance Σ has E‖m‖² = ‖μ‖² + tr Σ / n. In many dimensions the second
term is most of it. Subtracting its estimate leaves a U-statistic (Hoeffding, 1948): the mean of
⟨xᵢ, xⱼ⟩ over all pairs. Its variance is about 4 μᵀΣμ / n + 2 tr Σ² / n². Both terms are estimated
as the samples stream past, without Σ. docs/study-methods.md has the intervals' measured coverage.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastopt.studies.inference.confidence import student, student_p_value, unskewed
from fastopt.studies.intervals import UNKNOWN, Interval
from fastopt_kernels.interface.moments import RowSums

_SKEW = 6.0  # That of a lognormal variable with σ = 1. The skew along a mean is not measured.


def unbiased_square(mean_square: float, sums: RowSums, n: int) -> float:
    """‖μ‖², or ‖μ − target‖², from that of the mean of n independent vectors."""
    return mean_square - float(sums.variance) / n


class Spread(NamedTuple):
    """Of n vectors: the sum of the components' variances, and the sum of their squares."""

    n: int
    trace: float
    diagonal: float


@dataclass
class NoiseShape:
    """Running estimates of tr Σ², and of the variance along μ, each as a ratio of two sums.

    Inner products of centred vectors are U-centred (Székely and Rizzo, 2014), which rids them of
    the vectors' own lengths. The variance along μ is then that of the jackknife.
    """

    pair_squares: float = 0.0
    pairs: float = 0.0
    along_squares: float = 0.0
    along_pairs: float = 0.0  # What tr Σ² is multiplied by in `along_squares`.
    along_length: float = 0.0  # What the variance along μ is multiplied by.

    def add(self, sums: RowSums, n: int, first: int, *, about_target: bool) -> None:
        """Take in the rows from `first` on, with which the stream has n."""
        if n < 4:
            return
        spreads, variance = sums.spreads, sums.variance
        products = sums.lagged[1:] + (spreads[1:] + spreads[:-1] - variance) / (n - 2)
        self.pair_squares += float(np.einsum("i,i", products, products))
        self.pairs += len(products) * (n - 3) / (n - 1)

        along = sums.along_error if about_target else sums.along_mean
        influence = (along - (spreads - variance * (n - 1) / n) / (n - 2))[first:]
        square = sums.error_square if about_target else sums.mean_square
        weight = n * len(influence)  # Later means are the more precise.
        self.along_squares += n * n / (n - 1) * float(np.einsum("i,i", influence, influence))
        self.along_pairs += weight / (n - 2)
        self.along_length += weight * unbiased_square(square, sums, n)

    def squared_length(self, square: float, spread: Spread) -> SquaredLength:
        """What vectors show whose mean has this squared length."""
        n, trace, diagonal = spread
        value = square - trace / n
        # tr Σ² is at least its diagonal's share, which a few pairs of sparse vectors could miss.
        trace_of_square = max(self.pair_squares / self.pairs, diagonal) if self.pairs else math.inf
        along = largest = min(math.sqrt(trace_of_square), trace)  # No direction has more variance.
        if self.along_length > 0:
            found = (self.along_squares - self.along_pairs * largest * largest) / self.along_length
            along = min(max(found, 0), 2 * largest, trace)  # That bound is an estimate too.
        return SquaredLength(value, along * max(value, 0) / n, largest / n, trace / n, n)


class SquaredLength(NamedTuple):
    """An unbiased estimate of ‖μ‖², which may be negative, and what its error depends on.

    Attributes:
        along: μᵀΣμ / n.
        across: √(tr Σ²) / n.
        noise: tr Σ / n.
        units: n. With 0, the value is exact.
    """

    value: float
    along: float = 0.0
    across: float = 0.0
    noise: float = 0.0
    units: int = 0

    @classmethod
    def mean_of(cls, lengths: Sequence[SquaredLength]) -> SquaredLength:
        """The average of independent estimates, each from as many units."""
        value, along, across, noise, units = np.array(lengths).T
        count, pooled = len(lengths), math.hypot(*across)
        sums = value.sum(), along.sum() / count, pooled, noise.sum()
        value, along, across, noise = (float(each / count) for each in sums)
        return cls(value, along, across, noise, int(units[0]) and int(units.sum()) - count + 1)

    @property
    def directions(self) -> float:
        """Over how many directions the noise is in effect spread: (tr Σ)² / tr Σ²."""
        return (self.noise / self.across) ** 2 if self.across else 0.0

    def interval(self, widening: float = 1.0) -> Interval:
        """In one dimension this is Student's interval for the mean, squared.

        In more, the upper end allows for the direction in which a mean hides best.
        """
        value, along, across, noise, units = self
        if units == 1 or not math.isfinite(value + along + across):
            return UNKNOWN
        estimate = max(value, 0)
        if not across:
            return Interval(estimate, estimate, estimate)
        t, spread = student(units), math.hypot(math.sqrt(along), across)
        high = max(value, -across) + 2 * t * spread + (t * t + 1) * across
        length = math.sqrt(max(value + noise, 0))  # Of the samples' mean.
        low = 0.0
        if length * length > t * spread:
            low = value - 2 * t * spread + (t * t + 1) * (spread / length) ** 2
        high = estimate + widening * (high - estimate)
        return Interval(estimate, min(max(low, 0), estimate), high)

    def p_value(self) -> float:
        """The chance of so large a value were μ zero, with all the noise in one direction.

        Noise that lies along the mean may be skewed, and is allowed for as far as it does.
        """
        if not (self.value > 0 and self.across):
            return 1.0
        share = min(self.along / self.value / self.across, 1)
        t = math.sqrt(self.value / self.across + 1)
        return student_p_value(unskewed(t, share * _SKEW / math.sqrt(self.units)), self.units)
