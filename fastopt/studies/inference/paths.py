"""What the replicates of a study along paths found, taken together."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastopt.stochastic.run import Run
from fastopt.studies.inference.bins import Bins
from fastopt.studies.inference.confidence import (
    ENOUGH_ALONG_PATHS,
    Evidence,
    mean_interval,
    variance_interval,
)
from fastopt.studies.inference.findings import MEASURES, Findings
from fastopt.studies.inference.path_sums import PathSums
from fastopt.studies.inference.sizes import StepLengths, sizes_along_paths
from fastopt.studies.intervals import Curve
from fastopt_kernels.arrays import Array, ieee_silently, to_host

# If one of a few replicates stands out, a third of the resamples lack it and have hardly any
# spread. Their pivots would stretch a band over decades, for no gain in coverage.
_BAND_SKEW = 1.5


class Replicate(NamedTuple):
    """What one path found for one estimator.

    Attributes:
        window_sums: Both variances, summed over each window of `record_every` steps.
        run: The path itself, if this estimator drove it.
        objectives: Then also any objective, at the start and at the end of each window.
    """

    sums: PathSums
    window_sums: Array
    run: Run | None
    objectives: Array | None


@ieee_silently
def findings_along_paths(
    replicates: Sequence[Replicate], steps: int, record_every: int
) -> Findings:
    """Pool one estimator's replicates, which have all taken so many steps."""
    pooled = copy.deepcopy(replicates[0].sums)
    for replicate in replicates[1:]:
        pooled.merge(replicate.sums)
    all_sums = [replicate.sums for replicate in replicates]
    evidence = _evidence(pooled.bins, [sums.bins for sums in all_sums])
    leaf_evidence = _evidence(pooled.leaf_bins, [sums.leaf_bins for sums in all_sums])
    step_evidence = _evidence(pooled.step_bins, [sums.step_bins for sums in all_sums])
    residuals = pooled.for_bias_test()

    points = steps * len(replicates)
    ends = np.array([*range(record_every, steps, record_every), steps])
    curves, objective = _variance_curves(replicates, ends, pooled.count // points), None
    if replicates[0].objectives is not None:
        objectives = np.array([replicate.objectives for replicate in replicates])
        intervals = [mean_interval(values) for values in objectives.T]
        curves["objective"], objective = Curve.of(np.append(0, ends), intervals), intervals[-1]
    return Findings(
        pooled,
        evidence,
        leaf_evidence,
        step_evidence[0] if step_evidence else None,
        variance=to_host(pooled.variance_sum) / points,
        signal=pooled.signal_sum / points,
        sizes=sizes_along_paths(_lengths(all_sums), evidence[0], residuals is not None),
        residuals=residuals,
        objective=objective,
        curves=curves,
        runs=tuple(replicate.run for replicate in replicates if replicate.run is not None),
        doubt=_repeat_doubt(replicates),
    )


def _lengths(replicates: Sequence[PathSums]) -> StepLengths | None:
    """By replicate, or by bin of steps if there is only one. None if there are none."""
    by_bin = [sums.lengths for sums in replicates if sums.lengths is not None]
    if not (by_bin and by_bin[0].any()):
        return None
    units = by_bin[0] if len(by_bin) == 1 else np.sum(by_bin, axis=1)
    return StepLengths(*units[StepLengths(*units.T).steps > 0].T)


def _evidence(pooled: Bins | None, replicates: Sequence[Bins | None]) -> list[Evidence]:
    if pooled is None or not pooled.count:
        return []
    totals = np.array([bins.sums.sum(axis=0) for bins in replicates if bins is not None])
    evidence = pooled.evidence()
    if len(replicates) == 1:
        return evidence
    # Only whole replicates are independent of each other, as the steps of one share a path.
    counts = np.full(len(replicates), pooled.count / len(replicates))
    return [
        each._replace(units=units, counts=counts, enough=ENOUGH_ALONG_PATHS)
        for each, units in zip(evidence, totals.T, strict=True)
    ]


def _variance_curves(
    replicates: Sequence[Replicate], ends: Array, samples_per_step: int
) -> dict[str, Curve]:
    """Each variance, averaged over the steps since the point before."""
    sums = np.array([replicate.window_sums for replicate in replicates])
    curves = {}
    for series, quantity in enumerate(MEASURES):
        intervals = []
        for units, width in zip(sums[:, :, series].T, np.diff(ends, prepend=0), strict=True):
            counts = np.full(len(replicates), width * samples_per_step)
            evidence = Evidence(float(units.mean() / width), units, counts, np.nan)
            intervals.append(variance_interval(evidence, _BAND_SKEW))
        curves[quantity] = Curve.of(ends.copy(), intervals)
    return curves


def _repeat_doubt(replicates: Sequence[Replicate]) -> str | None:
    """Object to replicates with the same variances, in a study too long for that to be luck."""
    all_bins = [replicate.sums.bins.sums for replicate in replicates]
    varied = [bins.tobytes() for bins in all_bins if len(np.unique(bins[:, 0])) > 8]
    if len(set(varied)) == len(varied):
        return None
    return (
        "some replicates are identical, so the intervals are too narrow, as happens if it draws "
        "from a generator of its own instead of its rng argument"
    )
