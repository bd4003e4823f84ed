"""A test of whether an estimator's mean is the reference's.

Each component gets a t-test. That alone accuses unbiased estimators, since it knows nothing of
rounding, or of draws too rare to have come up. So a component's alarm counts only if neither could
be its cause, and if all the alarms are set aside, the test is inconclusive.

Draws that never came up, and that nothing in the samples hints at, are beyond any test.
So "biased" is a verdict on the draws that are common enough to be seen.

A bias that is spread thinly over many components shows in none of them, but in its length.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from fastopt.studies.estimate import BIASED_BELOW
from fastopt.studies.inference.confidence import is_dominated, unskewed
from fastopt.studies.inference.moments import Moments, blocks
from fastopt.studies.inference.residuals import Residuals
from fastopt.studies.inference.sizes import Sizes
from fastopt_kernels.arrays import Array, ieee_silently

# The share of a sum's terms that rounding may leave in it.
_FLOAT32_ROUNDING, _FLOAT64_ROUNDING = 1e-6, 1e-12
_TERMS_PER_RESULT = 100  # How much larger than the gradient, or than 1, its terms may well be.

# These were set by simulation. docs/study-methods.md has the rates that they give.
_SKEW_ALLOWANCE_IF_DOMINATED = 3.0
_ENOUGH_CHANGES, _ENOUGH_GROUPS = 40, 32
_MISSED_PER_SKEW, _MISSED_IF_OTHERS_SPIKY, _SHOW_A_TAIL = 25, 20, 100
_FEW_DRAWS, _SPIKY_KURTOSIS, _MANY_COMPONENTS, _DWARFED = 20, 6, 8, 10
_TWO_VALUED = 0.98

_ALARM = 0.05  # A larger p-value needs no excuse, and is reported as it is.
_LENGTH_SHARE = 0.1  # The test of the bias's length adds at most this share to the false alarms.


class BiasTest(NamedTuple):
    """The outcome of `bias_test`.

    Attributes:
        p_value: Corrected for the number of components.
        doubt: Why the test is inconclusive, if it is.
    """

    p_value: float
    doubt: str | None = None


@ieee_silently
def bias_test(
    residuals: Residuals, sizes: Sizes, term_size: float, describe: Callable[[int], str]
) -> BiasTest:
    """Test that estimator − reference has mean zero in every component.

    Args:
        term_size: The size of the terms that cancel in the gradient, or 0 if that is not known.
        describe: Names a component.
    """
    if residuals.moments.count < 2:
        return BiasTest(math.nan, "one sample cannot be tested for bias")
    if not np.isfinite(residuals.moments.table[4].max()):
        return BiasTest(math.nan, "the samples' fourth powers do not fit in float64")
    test, size = _ComponentTest(residuals, term_size), len(residuals.mean)
    judged = [test.judge(components) for components in test.suspects()]
    p_value = float(np.min([each.p_value for each in judged], initial=1))
    if math.isnan(p_value):
        return BiasTest(math.nan, "the samples' fourth powers do not fit in float64")
    doubts = [each.doubt for each in judged if each.doubt]
    if not doubts and sizes.squared_bias and math.sqrt(sizes.squared_bias.low / size) > test.noise:
        p_value = min(p_value, sizes.p_value / _LENGTH_SHARE)
    if p_value < BIASED_BELOW or not doubts:
        return BiasTest(p_value)
    worst = max(doubts, key=lambda doubt: doubt.gap)
    return BiasTest(
        math.nan if sum(each.n_excused for each in judged) == size else p_value,
        f"the bias test is inconclusive: component {describe(worst.component)} is off by "
        f"{worst.offset:.2g}, but {worst.excuse}",
    )


class _Doubt(NamedTuple):
    component: int
    gap: float
    offset: float
    excuse: str


class _Judgement(NamedTuple):
    """Of some components: the least p-value without an excuse, and the worst alarm with one."""

    p_value: float
    n_excused: int
    doubt: _Doubt | None


class _ComponentTest:
    """Works through the components in blocks, as there may be millions.

    Attributes:
        noise: How far off rounding may put a component.
    """

    def __init__(self, residuals: Residuals, term_size: float) -> None:
        self._residuals, self._size = residuals, len(residuals.mean)
        self._blocks = blocks(self._size)
        self._largest = max(residuals.reference_size(block).max() for block in self._blocks)
        # An estimator that never varies counts as exact too, unless it drew nothing but zeros.
        changes = residuals.reference_changes
        self._is_exact = changes is None or bool(self._largest > 0 and not changes.any())
        self._rounding = _FLOAT32_ROUNDING if residuals.in_float32 else _FLOAT64_ROUNDING
        self.noise = self._rounding * max(term_size, _TERMS_PER_RESULT * max(self._largest, 1))

    def suspects(self) -> Iterator[Array]:
        """The components whose p-value could be below 1. No correction makes a t larger."""
        from scipy.special import stdtrit

        residuals, n = self._residuals, self._residuals.moments.count
        least = -stdtrit(n - 1, 1 / (2 * self._size)) / math.sqrt(n)
        for block in self._blocks:
            deviation = np.sqrt(residuals.moments.columns(block).variance)
            suspect = abs(residuals.mean[block]) > least * deviation
            suspect |= (residuals.changes[block] == 0) & (deviation > 0)
            if suspect.any():
                yield block.start + np.flatnonzero(suspect)

    def judge(self, components: Array) -> _Judgement:
        residuals, n = self._residuals, self._residuals.moments.count
        moments, mean = residuals.moments.columns(components), residuals.mean[components]
        changes = residuals.changes[components]
        # Where neither side varies at a point, no difference is noise, nor may it cancel along a
        # path.
        steady = (changes == 0) & self._is_exact
        offset = np.where(steady, np.hypot(mean, np.sqrt(moments.variance)), abs(mean))
        size, largest = residuals.reference_size(components), self._largest
        negligible = np.clip(self._rounding * largest, _FLOAT32_ROUNDING * size, 1e-3 * size)
        gap = np.maximum(offset - negligible - _FLOAT64_ROUNDING * largest, 0)

        units = n if residuals.groups is None else residuals.groups.count
        worth = self._worth(components)
        p_values = np.where(steady, gap == 0, self._p_values(gap, moments, worth, units))
        # A few groups can neither confirm nor clear what the rows suggest.
        unconfirmed = ~(p_values < BIASED_BELOW) & (units < min(n, _ENOUGH_GROUPS))
        if unconfirmed.any():
            p_values[unconfirmed] = self._p_values(gap, moments, n, n)[unconfirmed]
        if (p_values >= _ALARM).all():
            return _Judgement(float(p_values.min()), 0, None)

        if residuals.reference_changes is not None and not self._is_exact:
            changes = np.minimum(changes, residuals.reference_changes[components])
        missed_tail = self._missed_tail(moments, mean, worth)
        hardly_varied = changes < min(n / 3, _ENOUGH_CHANGES)
        excuses = {
            "that may be rounding": gap < self.noise,
            "it never or hardly varied, so a rare draw could make up for it": hardly_varied,
            "a few draws from a long tail would make up for it": gap < missed_tail,
            "a call's rows may depend on each other, and there were too few calls": unconfirmed,
        }
        excused = np.any(list(excuses.values()), axis=0) & (p_values < _ALARM)
        doubtful, doubt = excused & (p_values < BIASED_BELOW), None
        if doubtful.any():
            worst = int(np.argmax(np.where(doubtful, gap, -1)))
            excuse = next(text for text, holds in excuses.items() if holds[worst])
            doubt = _Doubt(int(components[worst]), gap[worst], offset[worst], excuse)
        return _Judgement(float(p_values[~excused].min(initial=1)), int(excused.sum()), doubt)

    def _p_values(self, gap: Array, moments: Moments, n: Array, units: int) -> Array:
        """Each component's t-test, with Bonferroni's correction, on rows worth n in so many units.

        The sample's own skew is least reliable just when it matters, so the most that the kurtosis
        allows is taken: skew² ≤ kurtosis − 1. The mean's is √n times smaller.
        """
        from scipy.special import stdtr

        variance, kurtosis = moments.variance, moments.kurtosis
        skew = np.sqrt(np.maximum(kurtosis - 1, 0) / n)
        skew *= np.where(_is_dominated(moments), _SKEW_ALLOWANCE_IF_DOMINATED, 1)
        z = unskewed(gap / np.sqrt(variance / n), skew)
        z = np.where(variance == 0, np.where(gap > 0, np.inf, 0), z)
        return np.minimum(1, 2 * self._size * stdtr(units - 1, -z))

    def _missed_tail(self, moments: Moments, mean: Array, worth: Array) -> Array:
        """How far each component's mean may be off for want of large draws, like those seen.

        A component may have missed some if it is skewed towards the reference, by more than a
        normal sample would be. It may have too if others hold a few draws that stand out: many
        others, or any whose draws dwarf its own.
        """
        n = moments.count
        large_draw = np.sqrt(moments.variance * moments.kurtosis)
        skew = -np.sign(mean) * moments.skewness
        skewed = _is_dominated(moments) & (skew > max(1, 3 * math.sqrt(6 / n)))
        # The large draws among a few samples fall far short of a long tail's.
        draws = _MISSED_PER_SKEW * np.minimum(skew, 2) * max(1, _SHOW_A_TAIL / n)
        missed = np.where(skewed, draws * large_draw / n, 0)
        n_spiky, spike = self._spikes
        if not n_spiky:
            return missed
        suspect = (n_spiky >= _MANY_COMPONENTS) | (large_draw < spike / _DWARFED)
        return np.maximum(missed, suspect * _MISSED_IF_OTHERS_SPIKY * spike / worth)

    @functools.cached_property
    def _spikes(self) -> tuple[int, float]:
        """How many components hold a few draws that stand out, and the median size of those."""
        # The kurtosis of n samples is below n − 1, however far one of them stands out.
        found, least = [], min(_SPIKY_KURTOSIS, (self._residuals.moments.count - 1) / 2)
        for block in self._blocks:
            moments = self._residuals.moments.columns(block)
            kurtosis = moments.kurtosis
            spiky = (self._worth(block) / kurtosis < _FEW_DRAWS) & (kurtosis > least)
            if self._size < _MANY_COMPONENTS:
                # Among so few, one long tail says little of the rest. A rare event does: it makes
                # a component nearly two-valued, where alone skew² + 1 reaches the kurtosis.
                spiky &= moments.skewness**2 + 1 > _TWO_VALUED * kurtosis
            found.append(np.sqrt(moments.variance[spiky] * kurtosis[spiky]))
        spikes = np.concatenate(found)
        return len(spikes), float(np.median(spikes)) if len(spikes) else 0.0

    def _worth(self, components: Array | slice) -> Array:
        """Dependent rows are worth fewer independent ones (Kish's design effect), never more."""
        moments, groups = self._residuals.moments, self._residuals.groups
        if groups is None:
            return float(moments.count)
        variance = moments.columns(components).variance
        if_independent = groups.columns(components).variance * self._residuals.group_rows
        return moments.count * np.where(variance == 0, 1, np.fmin(variance / if_independent, 1))


def _is_dominated(moments: Moments) -> Array:
    return is_dominated(moments.count / moments.kurtosis, moments.count)
