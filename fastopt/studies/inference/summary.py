"""From running totals to estimates, intervals and warnings."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastopt.studies.inference.bias import BiasTest, bias_test
from fastopt.studies.inference.intervals import (
    Evidence,
    Interval,
    ratio_interval,
    variance_interval,
)
from fastopt.studies.plan import Plan
from fastopt.studies.result import Estimate, PartVariances, ReliabilityWarning, Study
from fastopt.studies.tally import AbstractTally
from fastopt_kernels.arrays import Array

_MEASURES = ("mean_variance", "norm_variance")
_ROUNDING = 1e-12  # A variance below this share of the whole is not worth a warning.


@dataclass(frozen=True)
class Findings:
    """One estimator's totals, in the form that `measure` and `compare` share.

    Attributes:
        tally: The totals themselves.
        evidence: One for each of the tally's series.
        variance: Each component's.
        signal: An estimate of ‖E g‖².
        extras: The fields of `Estimate` that only this kind of study has.
    """

    tally: AbstractTally
    evidence: Sequence[Evidence]
    variance: Array
    signal: float
    extras: Mapping[str, Any] = field(default_factory=dict)


def summarise(
    plan: Plan,
    findings: Mapping[str, Findings],
    settings: Mapping[str, Any],
    doubts: Sequence[str] = (),
) -> Study:
    """Make the study's result. `doubts` are warnings that the caller has already found."""
    estimates, doubts = {}, list(doubts)
    baseline = findings[plan.baseline]
    for name, found in findings.items():
        tally, residuals = found.tally, found.tally.residuals
        variances = [variance_interval(evidence) for evidence in found.evidence]
        ratios = [
            Interval(1.0, 1.0, 1.0)
            if found is baseline and top.value > 0
            else ratio_interval(top, bottom)
            for top, bottom in zip(found.evidence[:2], baseline.evidence[:2], strict=True)
        ]
        test = BiasTest(math.nan)
        if residuals.count:
            test = bias_test(residuals, tally.reference_size / residuals.count)
        estimates[name] = Estimate(
            mean_variance=variances[0],
            norm_variance=variances[1],
            mean_variance_ratio=ratios[0],
            norm_variance_ratio=ratios[1],
            variance=plan.export(found.variance),
            parts={
                part: PartVariances(*variances[2 * index : 2 * index + 2])
                for index, part in enumerate(tally.parts, start=1)
            },
            signal_to_noise=float(np.sqrt(np.maximum(found.signal, 0) / found.variance.sum())),
            effective_samples=found.evidence[0].effective_samples,
            seconds_per_sample=tally.seconds_per_sample,
            variance_times_seconds=variances[0].value * tally.seconds_per_sample,
            bias=plan.export(residuals.mean) if residuals.count else None,
            bias_p_value=test.p_value,
            **found.extras,
        )
        doubts += [f"{name!r}: {doubt}." for doubt in (_tail_doubt(found), test.doubt) if doubt]
    return Study(estimates, settings, doubts)


def issue_warnings(study: Study) -> Study:
    """Raise the study's warnings at the line that called `measure` or `compare`."""
    for message in study.warnings:
        warnings.warn(message, ReliabilityWarning, stacklevel=3)
    return study


def _tail_doubt(found: Findings) -> str | None:
    if not np.isfinite(found.tally.squares).all():
        return "the samples are too large for their variances to be judged in float64"
    owners = ["", *(f" of part {part!r}" for part in found.tally.parts)]
    labels = [f"{measure}{owner}" for owner in owners for measure in _MEASURES]
    dominated = {
        label: evidence.effective_samples
        for label, evidence in zip(labels, found.evidence, strict=True)
        if evidence.is_dominated and evidence.value > _ROUNDING * found.evidence[0].value
    }
    if not dominated:
        return None
    return (
        f"a few samples dominate {', '.join(dominated)} (in effect {min(dominated.values()):.0f} "
        f"of {found.tally.count:,}). The intervals are widened, but the truth may still be higher; "
        "draw more samples"
    )
