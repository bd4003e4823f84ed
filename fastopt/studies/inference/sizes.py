"""How large the bias and the noise are, beside the gradient."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastopt.studies.inference.confidence import (
    Evidence,
    student,
    student_p_value,
    variance_interval,
)
from fastopt.studies.inference.lengths import SquaredLength
from fastopt.studies.intervals import UNKNOWN, Interval
from fastopt_kernels.arrays import Array

# With noise in fewer directions, skew matters, and only the test of each component allows for it.
_MANY_DIRECTIONS = 8
_ENOUGH_UNITS = 16  # Fewer can show neither the noise's directions nor an uneven tail.


class Sizes(NamedTuple):
    """The fields of an `Estimate`, but that `squared_bias` is summed over the components.

    Attributes:
        p_value: That of a bias in the whole vector, where such a test can be trusted, or else 1.
    """

    noise_scale: Interval
    squared_bias: Interval | None = None
    relative_bias: Interval | None = None
    p_value: float = 1.0


class Lengths(NamedTuple):
    """At a point: ‖E g‖² and, with a reference r, ‖E g − E r‖² and ‖E r‖²."""

    signal: SquaredLength
    bias: SquaredLength | None = None
    reference: SquaredLength | None = None

    @classmethod
    def mean_of(cls, points: Sequence[Lengths]) -> Lengths:
        """The averages over independent points."""
        fields = (each for each in zip(*points, strict=True) if each[0] is not None)
        return cls(*map(SquaredLength.mean_of, fields))


def sizes_at_point(lengths: Lengths, variance: Evidence, size: int) -> Sizes:
    """Each ratio takes the far ends of both its terms, so it holds however they are related."""
    signal, bias, reference = lengths
    noise = variance_interval(variance).times(size)
    noise_scale = _over(noise, signal.interval(variance.widening))
    if bias is None or reference is None:
        return Sizes(noise_scale)
    squared = bias.interval(variance.widening)
    is_spread = bias.units >= _ENOUGH_UNITS and bias.directions >= _MANY_DIRECTIONS
    testable = is_spread and variance.is_even
    relative = _root(_over(squared, reference.interval()))
    return Sizes(noise_scale, squared, relative, bias.p_value() if testable else 1.0)


class StepLengths(NamedTuple):
    """Along paths: tr Σ, the three `Lengths`, and the count of steps, each summed in every unit."""

    noise: Array
    signal: Array
    bias: Array
    reference: Array
    steps: Array


def sizes_along_paths(units: StepLengths | None, variance: Evidence, has_reference: bool) -> Sizes:
    """Ratios of averages over the steps. With no `units`, none of them could be measured."""
    if units is None:
        return Sizes(UNKNOWN, UNKNOWN, UNKNOWN) if has_reference else Sizes(UNKNOWN)
    noise_scale = _fieller(units.noise, units.signal, variance.widening)
    if not has_reference:
        return Sizes(noise_scale)
    n, p_value = len(units.bias), 1.0
    if n > 1 and units.bias.mean() > 0 and variance.is_even:
        means = units.bias / units.steps
        p_value = student_p_value(float(means.mean() / means.std(ddof=1)) * math.sqrt(n), n)
    squared = _fieller(units.bias, units.steps, variance.widening)
    relative = _root(_fieller(units.bias, units.reference, variance.widening))
    return Sizes(noise_scale, squared, relative, p_value)


def _fieller(top: Array, bottom: Array, widening: float) -> Interval:
    """Fieller's interval for E top / E bottom, which are not negative though a unit's may be.

    It holds each ratio r at which top − r · bottom passes Student's test for a mean of zero. A top
    whose mean is negative is first raised to zero, so that the interval is never empty.
    """
    n, above, below = len(top), max(top.mean(), 0), bottom.mean()
    top = top - min(top.mean(), 0)
    value = _ratio(above, max(below, 0))
    if n < 2 or not np.isfinite(above + below):
        return Interval(value, math.nan, math.nan)
    if not (top.any() and bottom.any()):
        return Interval(value, value, value)
    # The roots of a·r² − 2b·r + c, measured from the estimate so that a tight interval keeps its
    # digits.
    centre, scale = value if below > 0 else 0.0, student(n) ** 2 / n
    excess = top - centre * bottom
    (excess_spread, shared), (_, bottom_spread) = scale * np.cov(excess, bottom)
    a = max(below, 0) ** 2 - bottom_spread
    b, c = -shared, max(excess.mean(), 0) ** 2 - excess_spread
    root = np.sqrt(b * b - a * c)
    if a > 0:
        low, high = centre + (b - root) / a, centre + widening * (b + root) / a
        return Interval(value, float(max(low, 0)), float(high))
    # The bottom may be zero. Then only a top that is surely not zero gives a bound, from below.
    is_positive = above**2 > scale * top.var(ddof=1)
    low = centre + (b - root) / a if is_positive and a < 0 else 0.0
    return Interval(value, float(max(low, 0)), math.inf)


def _over(top: Interval, bottom: Interval) -> Interval:
    return Interval(*map(_ratio, top, (bottom.value, bottom.high, bottom.low)))


def _ratio(top: float, bottom: float) -> float:
    return float(np.float64(top) / bottom)


def _root(interval: Interval) -> Interval:
    return Interval(*map(math.sqrt, interval))
