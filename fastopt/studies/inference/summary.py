"""From running sums to estimates, intervals and warnings."""

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from fastopt.stochastic.layout import Layout
from fastopt.studies.estimate import BIASED_BELOW, Estimate
from fastopt.studies.inference.bias import BiasTest, bias_test
from fastopt.studies.inference.confidence import Evidence, ratio_interval, variance_interval
from fastopt.studies.inference.findings import MEASURES, Findings
from fastopt.studies.intervals import UNKNOWN, Interval, LeafVariances, PartVariances
from fastopt.studies.result import ReliabilityWarning, Study
from fastopt_kernels.arrays import Array, ieee_silently

_ROUNDING = 1e-12  # A variance below this share of the whole is not worth a warning.


def summarise(
    findings: Mapping[str, Findings],
    settings: Mapping[str, Any],
    layout: Layout,
    term_size: Callable[[], float],
) -> Study:
    """Make the study's result.

    Args:
        term_size: For `bias_test`. It calls the reference, so it is asked only before a conviction.
    """
    estimates, messages, term_size = {}, [], functools.cache(term_size)
    # A long tail in the reference misleads the test of the bias's length as the estimator's would.
    reference = findings.get(settings["reference"])
    is_even = reference is None or reference.evidence[0].is_even
    for name, found in findings.items():
        test = BiasTest(math.nan)
        if found.residuals is not None:
            sizes = found.sizes if is_even else found.sizes._replace(p_value=1.0)
            test = bias_test(found.residuals, sizes, 0.0, layout.describe)
            if test.p_value < BIASED_BELOW and term_size():
                test = bias_test(found.residuals, sizes, term_size(), layout.describe)
        is_reference = name == settings["reference"]
        baseline = findings[settings["baseline"]]
        estimates[name] = _estimate(found, baseline, test, layout, is_reference)
        doubts = (found.doubt, _tail_doubt(found), test.doubt)
        messages += [f"{name!r}: {doubt}." for doubt in doubts if doubt]
    return Study(estimates, settings, messages)


@ieee_silently
def _estimate(
    found: Findings, baseline: Findings, test: BiasTest, layout: Layout, is_reference: bool
) -> Estimate:
    def export(flat: Array) -> Any:
        return layout.hand_over(layout.xp.asarray(flat))

    sums, squared_bias = found.sums, found.sizes.squared_bias
    relative_bias = found.sizes.relative_bias
    if is_reference:
        squared_bias = Interval(0.0, 0.0, 0.0)
    if squared_bias and relative_bias and not test.p_value < BIASED_BELOW:
        # The test knows of rounding and of rare draws. What it cannot rule out, nor do these.
        squared_bias, relative_bias = _down_to_zero(squared_bias), _down_to_zero(relative_bias)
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
        noise_scale=found.sizes.noise_scale,
        leaves=_leaves(found, layout),
        bias=None if found.residuals is None else export(found.residuals.mean),
        squared_bias=squared_bias and squared_bias.times(1 / layout.size),
        relative_bias=relative_bias,
        bias_p_value=test.p_value,
        bias_doubt=test.doubt,
        mean=None if found.mean is None else export(found.mean),
        objective=found.objective,
        curves=found.curves,
        runs=found.runs,
    )


def _down_to_zero(interval: Interval) -> Interval:
    return interval._replace(low=0.0) if interval.low > 0 else interval


def _leaves(found: Findings, layout: Layout) -> dict[str, LeafVariances]:
    sizes = [end - start for start, end in pairwise(layout.edges)]
    return {
        name: LeafVariances(variance_interval(evidence).times(1 / size) if size else UNKNOWN, size)
        for name, evidence, size in zip(layout.leaves, found.leaf_evidence, sizes, strict=False)
    }


def _ratio(top: Evidence, bottom: Evidence) -> Interval:
    if top is bottom and top.value > 0:
        return Interval(1.0, 1.0, 1.0)
    return ratio_interval(top, bottom)


def issue_warnings(study: Study) -> Study:
    """Raise the study's warnings at the line that called the public function."""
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
