"""A test of whether an estimator's mean is the reference's."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fastopt.studies.inference.confidence import is_dominated
from fastopt.studies.inference.residuals import Residuals

# Differences below these shares of a component's size, and of the largest one's, are rounding:
# an estimator may well work in float32, and the exact gradient's zeros are seldom exact.
_COMPONENT_ROUNDING = 1e-6
_VECTOR_ROUNDING = 1e-12
_SKEW_ALLOWANCE_IF_DOMINATED = 3.0


class BiasTest(NamedTuple):
    """The outcome of `bias_test`.

    Attributes:
        p_value: Corrected for the number of components.
        doubt: Why a small p-value may be a false alarm, if there is a reason.
    """

    p_value: float
    doubt: str | None = None


def bias_test(sums: Residuals) -> BiasTest:
    """Test that estimator − reference has mean zero in every component.

    Skew is what makes a t-test cry wolf: samples that miss a long tail have a shifted mean and a
    small spread at once. To first order t ≈ z + a(2z² + 1)/6 for a normal z, with a = skew / √n
    (Cornish and Fisher). The sample's own skew is least reliable just when it matters, so a is set
    to the most that the kurtosis allows, since skew² ≤ kurtosis − 1. Each component's z is solved
    for, and the smallest p-value gets Bonferroni's correction.

    Args:
        residuals: The moments of estimator − reference.
        size: The mean magnitude of each component of the reference.
    """
    from scipy.special import stdtr

    residuals = sums.moments
    n = residuals.count
    size = sums.reference_size / n
    if n < 2:
        return BiasTest(math.nan)
    rounding = _COMPONENT_ROUNDING * size + _VECTOR_ROUNDING * size.max()
    gap = np.maximum(np.abs(residuals.mean) - rounding, 0)
    variance, kurtosis = residuals.variance, residuals.kurtosis
    constant = variance == 0
    if not np.isfinite(kurtosis[~constant]).all():
        return BiasTest(math.nan, "the samples' fourth powers do not fit in float64")

    dominated = is_dominated(n / kurtosis, n)
    skew = np.sqrt(np.maximum(kurtosis - 1, 0) / n)
    skew *= np.where(dominated, _SKEW_ALLOWANCE_IF_DOMINATED, 1)
    excess = np.maximum(gap / np.sqrt(variance / n) - skew / 6, 0)
    z = 2 * excess / (1 + np.sqrt(1 + 4 / 3 * skew * excess))
    z[constant] = np.where(gap[constant] > 0, np.inf, 0)
    p_values = np.minimum(1, 2 * len(z) * stdtr(n - 1, -z))

    p_value, alarms = float(p_values.min()), p_values < 0.05
    if not alarms.any() or (alarms & ~dominated & ~constant).any():
        return BiasTest(p_value)
    worst = int(z.argmax())
    if constant[worst]:
        cause = f"never varied in {n:,} samples, and a rare draw could make up the difference"
    else:
        cause = "a few samples dominate"
    return BiasTest(p_value, f"the sign of bias rests on component {worst}, which {cause}")
