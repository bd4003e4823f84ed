"""A test of whether an estimator's mean is the reference's.

Each component gets a t-test. That alone accuses unbiased estimators, since it knows nothing of
rounding, or of draws too rare to have come up. So a component's alarm counts only if neither could
be its cause, and if all the alarms are set aside, the test is inconclusive.
"""

import math
from typing import NamedTuple

import numpy as np

from fastopt.studies.estimate import BIASED_BELOW
from fastopt.studies.inference.confidence import is_dominated
from fastopt.studies.inference.moments import Moments
from fastopt.studies.inference.residuals import Residuals
from fastopt_kernels.arrays import Array, ieee_silently

# The share of a sum's terms that rounding may leave in it.
_FLOAT32_ROUNDING, _FLOAT64_ROUNDING = 1e-6, 1e-12
_TERMS_PER_RESULT = 100  # How much larger than the gradient, or than 1, its terms may well be.

# These were set by simulation. docs/studies.md has the rates that they give.
_SKEW_ALLOWANCE_IF_DOMINATED = 3.0
_ENOUGH_CHANGES, _ENOUGH_GROUPS = 40, 32
_MISSED_PER_SKEW, _MISSED_IF_OTHERS_SPIKY = 25, 20
_FEW_DRAWS, _SPIKY_KURTOSIS, _MANY_COMPONENTS, _DWARFED = 20, 6, 8, 10

_ALARM = 0.05  # A larger p-value needs no excuse, and is reported as it is.


class BiasTest(NamedTuple):
    """The outcome of `bias_test`.

    Attributes:
        p_value: Corrected for the number of components.
        doubt: Why the test is inconclusive, if it is.
    """

    p_value: float
    doubt: str | None = None


@ieee_silently
def bias_test(residuals: Residuals, term_size: float = 0.0) -> BiasTest:
    """Test that estimator − reference has mean zero in every component.

    Args:
        term_size: The size of the terms that cancel in the gradient, if that is known.
    """
    moments, n = residuals.moments, residuals.moments.count
    if n < 2:
        return BiasTest(math.nan, "one sample cannot be tested for bias")
    if not np.isfinite(moments.kurtosis[moments.variance != 0]).all():
        return BiasTest(math.nan, "the samples' fourth powers do not fit in float64")

    # Where neither side varies at a point, no difference is noise, nor may it cancel along a path.
    steady = (residuals.changes == 0) & residuals.reference_is_exact
    offset = np.where(steady, np.hypot(moments.mean, np.sqrt(moments.variance)), abs(moments.mean))
    size = residuals.reference_size / n
    rounding = _FLOAT32_ROUNDING if residuals.in_float32 else _FLOAT64_ROUNDING
    negligible = np.clip(rounding * size.max(), _FLOAT32_ROUNDING * size, 1e-3 * size)
    gap = np.maximum(offset - negligible - _FLOAT64_ROUNDING * size.max(), 0)
    term_size = max(term_size, _TERMS_PER_RESULT * max(size.max(), 1))

    units, worth = n, np.full(len(gap), float(n))
    if (groups := residuals.groups) is not None:
        # Dependent rows are worth fewer independent ones (Kish's design effect), but never more.
        units, worth = groups.count, n * np.fmin(moments.variance / groups.variance, 1)
        worth[moments.variance == 0] = n
    p_values = np.where(steady, gap == 0, _p_values(gap, moments, worth, units))
    # A few groups can neither confirm nor clear what the rows suggest.
    unconfirmed = ~(p_values < BIASED_BELOW) & (units < min(n, _ENOUGH_GROUPS))
    if unconfirmed.any():
        p_values[unconfirmed] = _p_values(gap, moments, n, n)[unconfirmed]

    excuses = {
        "that may be rounding": gap < rounding * term_size,
        "it never or hardly varied, so a rare draw could make up for it": _hardly_varied(residuals),
        "a few draws from a long tail would make up for it": gap < _missed_tail(moments, worth),
        "a call's rows may depend on each other, and there were too few calls": unconfirmed,
    }
    excused = np.any(list(excuses.values()), axis=0) & (p_values < _ALARM)
    p_value = float(p_values[~excused].min(initial=1))
    doubtful = excused & (p_values < BIASED_BELOW)
    if p_value < BIASED_BELOW or not doubtful.any():
        return BiasTest(p_value)
    worst = int(np.argmax(gap * doubtful))
    excuse = next(text for text, holds in excuses.items() if holds[worst])
    return BiasTest(
        math.nan if excused.all() else p_value,
        f"the bias test is inconclusive: component {worst} is off by {offset[worst]:.2g}, "
        f"but {excuse}",
    )


def _p_values(gap: Array, moments: Moments, n: Array, units: int) -> Array:
    """Each component's t-test, with Bonferroni's correction, on rows worth n in so many units.

    Skew is what makes a t-test cry wolf: samples that miss a long tail have a shifted mean and a
    small spread at once. To first order t ≈ z + a(2z² + 1)/6 for a normal z, with a = skew / √n
    (Cornish and Fisher). The sample's own skew is least reliable just when it matters, so a is set
    to the most that the kurtosis allows, since skew² ≤ kurtosis − 1, and z is solved for.
    """
    from scipy.special import stdtr

    variance, kurtosis = moments.variance, moments.kurtosis
    skew = np.sqrt(np.maximum(kurtosis - 1, 0) / n)
    skew *= np.where(_is_dominated(moments), _SKEW_ALLOWANCE_IF_DOMINATED, 1)
    excess = np.maximum(gap / np.sqrt(variance / n) - skew / 6, 0)
    z = 2 * excess / (1 + np.sqrt(1 + 4 / 3 * skew * excess))
    z = np.where(variance == 0, np.where(gap > 0, np.inf, 0), z)
    return np.minimum(1, 2 * len(z) * stdtr(units - 1, -z))


def _is_dominated(moments: Moments) -> Array:
    return is_dominated(moments.count / moments.kurtosis, moments.count)


def _hardly_varied(residuals: Residuals) -> Array:
    """The components that say nothing of how large their rare draws are."""
    enough = min(residuals.moments.count / 3, _ENOUGH_CHANGES)
    changes = residuals.changes
    if not residuals.reference_is_exact:
        changes = np.minimum(changes, residuals.reference_changes)
    return changes < enough


def _missed_tail(moments: Moments, worth: Array) -> Array:
    """How far each component's mean may be off for want of large draws, like those that were seen.

    A component may have missed some if it is skewed towards the reference, by more than a normal
    sample would be. It may have too if others hold a few draws that stand out: many others, or any
    whose draws dwarf its own.
    """
    n, kurtosis = moments.count, moments.kurtosis
    large_draw = np.sqrt(moments.variance * kurtosis)
    skew = -np.sign(moments.mean) * moments.skewness
    skewed = _is_dominated(moments) & (skew > max(1, 3 * math.sqrt(6 / n)))
    missed = np.where(skewed, _MISSED_PER_SKEW * np.minimum(skew, 2) * large_draw / n, 0)
    spiky = (worth / kurtosis < _FEW_DRAWS) & (kurtosis > _SPIKY_KURTOSIS)
    if len(spiky) < _MANY_COMPONENTS or not spiky.any():
        return missed
    spike = np.median(large_draw[spiky])
    suspect = (spiky.sum() >= _MANY_COMPONENTS) | (large_draw < spike / _DWARFED)
    return np.maximum(missed, suspect * _MISSED_IF_OTHERS_SPIKY * spike / worth)
