"""From running sums to estimates, intervals and warnings."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastopt.stochastic.run import Run
from fastopt.studies.estimate import BIASED_BELOW, Estimate
from fastopt.studies.inference.bias import BiasTest, bias_test
from fastopt.studies.inference.confidence import (
    Evidence,
    has_heavy_component,
    ratio_interval,
    variance_interval,
)
from fastopt.studies.inference.sums import PointSums, RunningSums, signal
from fastopt.studies.intervals import Curve, Interval, PartVariances
from fastopt.studies.result import ReliabilityWarning, Study
from fastopt_kernels.arrays import Array, ieee_silently

MEASURES = ("mean_variance", "norm_variance")
_ROUNDING = 1e-12  # A variance below this share of the whole is not worth a warning.


@dataclass(frozen=True)
class Findings:
    """One estimator's sums, in the form that `measure` and `compare` share.

    Attributes:
        evidence: One for each series of the sums.
        step_evidence: That for `step_variance`, if it was measured.
        variance: Each component's.
        signal: An estimate of ‖E g‖².
        doubt: A reason for a warning. The other fields go to the `Estimate` as they are.
    """

    sums: RunningSums
    evidence: Sequence[Evidence]
    step_evidence: Evidence | None
    variance: Array
    signal: float
    mean: Array | None = None
    objective: Interval | None = None
    curves: Mapping[str, Curve] = field(default_factory=dict)
    runs: Sequence[Run] = ()
    doubt: str | None = None


@ieee_silently
def findings_at_point(sums: PointSums) -> Findings:
    """What one estimator's samples at a single point show."""
    evidence = [
        sums.bins.evidence(series, float(moments.variance.mean()))
        for series, moments in enumerate(sums.moments)
    ]
    whole, step_evidence = sums.moments[0], None
    evidence[0] = evidence[0]._replace(has_heavy_component=has_heavy_component(whole))
    if sums.step_bins and sums.step_moments:
        step_evidence = sums.step_bins.evidence(0, float(sums.step_moments.variance.mean()))
    return Findings(
        sums,
        evidence,
        step_evidence,
        variance=whole.variance,
        signal=signal(whole.mean, evidence[0].value, whole.count),
        mean=whole.mean,
    )


def summarise(
    findings: Mapping[str, Findings],
    settings: Mapping[str, Any],
    export: Callable[[Array], Any],
    term_size: Callable[[], float],
) -> Study:
    """Make the study's result.

    Args:
        export: Turns a flat host vector into one like the caller's x.
        term_size: For `bias_test`. It calls the reference, so it is asked only before a conviction.
    """
    estimates, messages, term_size = {}, [], functools.cache(term_size)
    for name, found in findings.items():
        residuals = found.sums.residuals
        test = bias_test(residuals) if residuals.moments.count else BiasTest(math.nan)
        if test.p_value < BIASED_BELOW:
            test = bias_test(residuals, term_size())
        estimates[name] = _estimate(found, findings[settings["baseline"]], test, export)
        doubts = (found.doubt, _tail_doubt(found), test.doubt)
        messages += [f"{name!r}: {doubt}." for doubt in doubts if doubt]
    return Study(estimates, settings, messages)


@ieee_silently
def _estimate(
    found: Findings, baseline: Findings, test: BiasTest, export: Callable[[Array], Any]
) -> Estimate:
    sums, residuals = found.sums, found.sums.residuals.moments
    variances = [variance_interval(evidence) for evidence in found.evidence]
    step, baseline_step = found.step_evidence, baseline.step_evidence
    return Estimate(
        mean_variance=variances[0],
        norm_variance=variances[1],
        mean_variance_ratio=_ratio(found.evidence[0], baseline.evidence[0]),
        norm_variance_ratio=_ratio(found.evidence[1], baseline.evidence[1]),
        step_variance=variance_interval(step) if step else None,
        step_variance_ratio=_ratio(step, baseline_step) if step and baseline_step else None,
        variance=export(found.variance),
        parts={
            part: PartVariances(*variances[2 * index : 2 * index + 2])
            for index, part in enumerate(sums.parts, start=1)
        },
        signal_to_noise=float(np.sqrt(np.maximum(found.signal, 0) / found.variance.sum())),
        effective_samples=found.evidence[0].effective_samples,
        seconds_per_sample=sums.cost.seconds_per_sample,
        variance_times_seconds=variances[0].value * sums.cost.seconds_per_sample,
        bias=export(residuals.mean) if residuals.count else None,
        bias_p_value=test.p_value,
        bias_doubt=test.doubt,
        mean=None if found.mean is None else export(found.mean),
        objective=found.objective,
        curves=found.curves,
        runs=found.runs,
    )


def _ratio(top: Evidence, bottom: Evidence) -> Interval:
    if top is bottom and top.value > 0:
        return Interval(1.0, 1.0, 1.0)
    return ratio_interval(top, bottom)


def issue_warnings(study: Study) -> Study:
    """Raise the study's warnings at the line that called `measure` or `compare`."""
    for message in study.warnings:
        warnings.warn(message, ReliabilityWarning, stacklevel=3)
    return study


def _tail_doubt(found: Findings) -> str | None:
    if not np.isfinite(found.sums.bins.squares).all():
        return "the samples are too large for their variances to be judged in float64"
    owners = ["", *(f" of part {part!r}" for part in found.sums.parts)]
    labels = [f"{measure}{owner}" for owner in owners for measure in MEASURES]
    dominated = {
        label: evidence.effective_samples
        for label, evidence in zip(labels, found.evidence, strict=True)
        if evidence.is_dominated and evidence.value > _ROUNDING * found.evidence[0].value
    }
    if not dominated:
        return None
    return (
        f"a few samples dominate {', '.join(dominated)} (in effect {min(dominated.values()):.0f} "
        f"of {found.sums.count:,}). The intervals are widened, but the truth may still be higher; "
        "draw more samples"
    )
