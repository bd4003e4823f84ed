"""95% intervals that hold up under skewed, heavy-tailed samples.

A variance is a mean of squared deviations, and a variance ratio is a ratio of two such means. So
each is Σa / Σb over independent units (bins of samples, or whole replicates), and one method
serves for all. docs/study-methods.md gives its measured coverage.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from fastopt.studies.inference.moments import Moments
from fastopt.studies.intervals import Interval
from fastopt_kernels.arrays import Array

_TAIL = 0.025
_RESAMPLES = 999
_FEWEST_TO_RESAMPLE = 6  # Below this, too many resamples repeat one unit and so have no spread.
_WIDENING = 2.0
_HEAVY_KURTOSIS = 12

# Effective samples that suffice however many were drawn. Along paths it takes more, since a rare
# path can have a heavier tail than any that was run. Both were set by simulation.
ENOUGH_AT_A_POINT, ENOUGH_ALONG_PATHS = 200, 1000


class Evidence(NamedTuple):
    """What is known of one variance.

    Attributes:
        value: Its estimate.
        units: The sum of the squared deviations in each independent unit.
        counts: The number of samples in each unit.
        effective_samples: (Σq)² / Σq² over single squared deviations q. It is a third of the
            samples for a normal variable, and near 1 if one sample holds all the variance.
        enough: See `is_dominated`.
        has_heavy_component: Whether a few samples dominate a component that holds much of it.
            Averaging over the components hides that from `effective_samples`.
    """

    value: float
    units: Array
    counts: Array
    effective_samples: float
    enough: int = ENOUGH_AT_A_POINT
    has_heavy_component: bool = False

    @property
    def is_dominated(self) -> bool:
        few = is_dominated(self.effective_samples, self.counts.sum(), self.enough)
        return bool(few) or self.has_heavy_component

    @property
    def is_even(self) -> bool:
        """Whether no samples stand out. Even a few can show that, if they have many components."""
        alike = self.effective_samples > self.counts.sum() / 2 and not self.has_heavy_component
        return bool(alike) or not self.is_dominated

    @property
    def widening(self) -> float:
        """A tail that was not drawn can only raise a variance, so only that side is widened."""
        return _WIDENING if self.is_dominated else 1.0


def is_dominated(effective_samples: Any, n_samples: Any, enough: int = ENOUGH_AT_A_POINT) -> Any:
    """Whether so few samples carry a variance that its tail has probably not been seen."""
    return effective_samples < np.clip(n_samples / _HEAVY_KURTOSIS, 20, enough)


def has_heavy_component(moments: Moments, variance: Array) -> bool:
    """Whether a heavy tail dominates some component that holds a tenth of the variance."""
    kurtosis = moments.columns(np.flatnonzero(variance > variance.sum() / 10)).kurtosis
    heavy = (kurtosis > _HEAVY_KURTOSIS) & is_dominated(moments.count / kurtosis, moments.count)
    return bool(heavy.any())


def variance_interval(evidence: Evidence, most_skew: float = math.inf) -> Interval:
    """The interval of one variance. No margin is over `most_skew` times Student's."""
    n = float(evidence.counts.sum())
    # Estimating the mean adds this much, which is all the error there is for a two-valued sample.
    second_order = 2 / (n * (n - 1)) if n > 1 else math.nan
    below, above = _log_margins(evidence.units, evidence.counts, second_order, most_skew)
    return _around(evidence.value, below, above * evidence.widening)


def ratio_interval(top: Evidence, bottom: Evidence) -> Interval:
    """The interval of a ratio of variances, whose units are paired by their shared streams."""
    if not bottom.value > 0:
        return Interval(math.inf if top.value > 0 else math.nan, math.nan, math.nan)
    below, above = _log_margins(top.units, bottom.units)
    return _around(top.value / bottom.value, below * bottom.widening, above * top.widening)


def mean_interval(values: Array) -> Interval:
    """Student's interval for the mean of independent values of either sign."""
    mean, n = float(values.mean()), len(values)
    margin = student(n) * float(values.std(ddof=1)) / math.sqrt(n) if n > 1 else math.nan
    return Interval(mean, mean - margin, mean + margin)


def _around(value: float, below: float, above: float) -> Interval:
    return Interval(value, float(value * np.exp(-below)), float(value * np.exp(above)))


def _log_margins(
    top: Array, bottom: Array, extra_variance: float = 0.0, most_skew: float = math.inf
) -> tuple[float, float]:
    """How far below and above log(Σtop / Σbottom) the truth may lie.

    On each side this is the larger of Student's margin and the studentised bootstrap's, which
    follows the skew.
    """
    n = len(top)
    if n < 2:
        return math.nan, math.nan
    if not top.any():
        return 0.0, 0.0
    top, bottom = top / top.sum(), bottom / bottom.sum()
    error = math.sqrt(n / (n - 1) * float(((top - bottom) ** 2).sum()) + extra_variance)
    below = above = student(n)
    if n >= _FEWEST_TO_RESAMPLE and error > 1e-12:
        pivots = _bootstrap_pivots(top, bottom, extra_variance)
        rank = round(_TAIL * (_RESAMPLES + 1))
        below, above = max(below, pivots[-rank]), max(above, -pivots[rank - 1])
    most = most_skew * student(n)
    return min(below, most) * error, min(above, most) * error


def _bootstrap_pivots(top: Array, bottom: Array, extra_variance: float) -> Array:
    """Each resample's log ratio over its own standard error, sorted. Both inputs sum to one."""
    n = len(top)
    # Written in the difference, the spread keeps its digits when the two are nearly equal.
    gap = top - bottom
    columns = np.stack([top, bottom, gap * gap, gap * bottom, bottom * bottom])
    # Not `@`, whose bits depend on the number of BLAS threads.
    tops, bottoms, gaps, mixed, squares = np.einsum("cu,ru->cr", columns, _resamples(n))
    excess = tops / bottoms - 1
    spread = np.maximum(gaps - 2 * excess * mixed + excess**2 * squares, 0) / tops**2
    pivots = np.log(tops / bottoms) / np.sqrt(n / (n - 1) * spread + extra_variance)
    # A resample that missed every non-zero unit shows that the data do not bound that side.
    pivots = np.select([tops == 0, bottoms == 0, np.isnan(pivots)], [-np.inf, np.inf, 0], pivots)
    return np.sort(pivots)


@functools.lru_cache(maxsize=4)
def _resamples(n: int) -> Array:
    """How often each resample holds each unit. The seed is fixed, so intervals are reproducible."""
    rng = np.random.default_rng(n)
    return rng.multinomial(n, np.full(n, 1 / n), size=_RESAMPLES).astype(np.float64)


def student(n: int) -> float:
    """How many standard errors the interval of a mean of n reaches to each side."""
    from scipy.special import stdtrit

    return float(stdtrit(n - 1, 1 - _TAIL))


def unskewed(t: Array, skew: Array) -> Array:
    """The normal z that gives this t statistic, if the mean has this skew.

    Skew is what makes a t-test cry wolf: samples that miss a long tail have a shifted mean and a
    small spread at once. To first order t ≈ z + skew · (2z² + 1) / 6 (Cornish and Fisher).
    """
    excess = np.maximum(t - skew / 6, 0)
    return 2 * excess / (1 + np.sqrt(1 + 4 / 3 * skew * excess))


def student_p_value(t: float, n: int) -> float:
    """The two-sided p-value of a mean of n that is t standard errors above zero."""
    from scipy.special import stdtr

    return float(2 * stdtr(n - 1, -t))
