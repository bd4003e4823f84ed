"""What studies at separate points found, taken together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.stochastic.layout import Layout
from fastopt.studies.arrays import deep_copy
from fastopt.studies.estimate import Estimate
from fastopt.studies.inference.findings import MEASURES, Findings
from fastopt.studies.inference.lengths import SquaredLength
from fastopt.studies.inference.moments import Moments
from fastopt.studies.inference.path_sums import PathSums
from fastopt.studies.inference.sizes import Lengths, sizes_at_point
from fastopt.studies.intervals import Curve, Interval
from fastopt_kernels.arrays import Array, ieee_silently, to_host


class TrackedSums(NamedTuple):
    """One estimator's records so far. It is replaced, never changed.

    Sample i of every record goes to the same bin, so the bins stay independent and alike however
    the points differ, and the average over the points has an interval as one point has.

    Attributes:
        lengths: Each record's.
        curves: By quantity, each record's interval.
    """

    pooled: PathSums
    lengths: list[Lengths]
    curves: dict[str, list[Interval]]

    @classmethod
    def of(cls, found: Findings, estimate: Estimate, layout: Layout) -> TrackedSums:
        """A single record."""
        intervals = {name: getattr(estimate, name) for name in (*MEASURES, "noise_scale")}
        if estimate.relative_bias is not None:
            intervals["relative_bias"] = estimate.relative_bias
        curves = {name: [interval] for name, interval in intervals.items()}
        return cls(_as_one_step(found, layout), [found.lengths] if found.lengths else [], curves)

    @ieee_silently
    def followed_by(self, later: TrackedSums) -> TrackedSums:
        pooled = deep_copy(self.pooled)
        pooled.merge(later.pooled)
        curves = {name: earlier + later.curves[name] for name, earlier in self.curves.items()}
        return TrackedSums(pooled, self.lengths + later.lengths, curves)

    @ieee_silently
    def findings(self, steps: Sequence[float]) -> Findings:
        pooled, count = self.pooled, len(steps)
        evidence, step_bins = pooled.bins.evidence(), pooled.step_bins
        return Findings(
            pooled,
            evidence,
            pooled.leaf_bins.evidence() if pooled.leaf_bins else [],
            step_bins.evidence()[0] if step_bins and step_bins.count else None,
            variance=to_host(pooled.variance_sum) / count,
            signal=pooled.signal_sum / count,
            sizes=sizes_at_point(Lengths.mean_of(self.lengths), evidence[0], pooled.size),
            residuals=pooled.for_bias_test(),
            curves={name: Curve.of(np.array(steps), each) for name, each in self.curves.items()},
        )

    def state_dict(self) -> dict[str, Any]:
        lengths = [[each for each in point if each is not None] for point in self.lengths]
        return {
            "pooled": self.pooled.state_dict(),
            "lengths": np.array(lengths),
            "curves": {name: np.array(intervals) for name, intervals in self.curves.items()},
        }

    @classmethod
    def from_state(cls, saved: SavedFields, layout: Layout, count: int) -> TrackedSums:
        curves = saved.section("curves")
        return cls(
            PathSums.from_state(saved.section("pooled"), layout),
            [
                Lengths(*map(SquaredLength._make, point))
                for point in saved.array("lengths").reshape(count, -1, 5).tolist()
            ],
            {
                name: list(map(Interval._make, curves.array(name, shape=(count, 3)).tolist()))
                for name in curves.entries
            },
        )


@ieee_silently
def _as_one_step(found: Findings, layout: Layout) -> PathSums:
    """The sums of a path that has only been to this point. They share no memory with `found`."""
    xp, source, sums = layout.xp, found.sums, PathSums(layout, found.sums.parts)
    sums.bins = source.bins.scaled_to([each.value for each in found.evidence])
    if source.leaf_bins is not None:
        sums.leaf_bins = source.leaf_bins.scaled_to([each.value for each in found.leaf_evidence])
    if source.step_bins is not None and found.step_evidence is not None:
        sums.step_bins = source.step_bins.scaled_to([found.step_evidence.value])
    sums.cost, sums.in_float32, sums.lengths = source.cost, source.in_float32, None
    sums.variance_sum, sums.signal_sum = xp.array(found.variance), found.signal
    if (residuals := found.residuals) is None:
        return sums

    def of_differences(moments: Moments, times: float) -> Moments:
        table: Array = moments.table * times ** np.array([[1], [1], [2], [3], [4]])
        table[0] -= (residuals.moments.mean - residuals.mean) * times
        return Moments(moments.count, xp.asarray(table), xp.array(moments.changes))

    sums.residuals = of_differences(residuals.moments, 1.0)
    if residuals.groups is not None:
        sums.groups = of_differences(residuals.groups, math.sqrt(residuals.group_rows))
    sums.reference_size = xp.asarray(abs(residuals.reference) * residuals.moments.count)
    sums.changes = xp.array(residuals.changes)
    if residuals.reference_changes is not None:
        sums.reference_changes = xp.array(residuals.reference_changes)
    return sums
