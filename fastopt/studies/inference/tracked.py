"""What studies at separate points found, taken together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.stochastic.layout import Layout
from fastopt.studies.estimate import Estimate
from fastopt.studies.inference.bins import Bins
from fastopt.studies.inference.findings import MEASURES, Findings
from fastopt.studies.inference.lengths import SquaredLength
from fastopt.studies.inference.moments import Moments, blocks
from fastopt.studies.inference.path_sums import PathSums
from fastopt.studies.inference.residuals import Residuals
from fastopt.studies.inference.sizes import Lengths, sizes_at_point
from fastopt.studies.intervals import Curve, Interval
from fastopt_kernels.arrays import ieee_silently, namespace, to_host


@dataclass
class TrackedSums:
    """One estimator's records so far.

    Sample i of every record goes to the same bin, so the bins stay independent and alike however
    the points differ, and the average over the points has an interval as one point has.

    Attributes:
        pooled: The sums of a path that has a step at each record.
        lengths: Each record's.
        curves: By quantity, each record's interval.
    """

    pooled: PathSums
    lengths: list[Lengths] = field(default_factory=list)
    curves: dict[str, list[Interval]] = field(default_factory=dict)

    @ieee_silently
    def add(self, found: Findings, estimate: Estimate) -> None:
        """Take in a record, in place. Its entry in `lengths` comes first, and shows it began."""
        assert found.lengths is not None
        self.lengths.append(found.lengths)
        for name in (*MEASURES, "noise_scale", "relative_bias"):
            if (interval := getattr(estimate, name)) is not None:
                self.curves.setdefault(name, []).append(interval)

        pooled, sums = self.pooled, found.sums
        pooled.bins.merge(sums.bins.scaled_to(found.evidence))
        if pooled.leaf_bins and sums.leaf_bins:
            pooled.leaf_bins.merge(sums.leaf_bins.scaled_to(found.leaf_evidence))
        if sums.step_bins and found.step_evidence:
            pooled.step_bins = pooled.step_bins or Bins(1)
            pooled.step_bins.merge(sums.step_bins.scaled_to([found.step_evidence]))
        pooled.cost += sums.cost
        pooled.in_float32 &= sums.in_float32
        pooled.signal_sum += found.signal
        pooled.variance_sum += namespace(pooled.variance_sum).asarray(found.variance)
        pooled.changes += sums.changes
        if found.residuals is not None:
            _add_residuals(pooled, found.residuals)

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


def _add_residuals(pooled: PathSums, residuals: Residuals) -> None:
    xp, rows = namespace(pooled.changes), residuals.moments

    def merged(total: Moments | None, moments: Moments, times: float) -> Moments:
        """With the moments of `times` the differences, which `moments` are a constant away from."""
        powers = len(moments.table) - 1
        total = total or Moments.empty(pooled.size, xp, powers)
        scales = times ** np.array([1, *range(1, powers + 1)])[:, None]
        for block in blocks(pooled.size):
            table = moments.table[:, block] * scales
            table[0] -= (rows.columns(block).mean - residuals.mean[block]) * times
            total.columns(block).merge(Moments(moments.count, xp.asarray(table)))
        return Moments(total.count + moments.count, total.table)

    pooled.residuals = merged(pooled.residuals, rows, 1.0)
    if residuals.groups is not None:
        pooled.groups = merged(pooled.groups, residuals.groups, math.sqrt(residuals.group_rows))
    for block in blocks(pooled.size):
        pooled.reference_size[block] += xp.asarray(residuals.reference_size(block) * rows.count)
    if residuals.reference_changes is not None:
        if pooled.reference_changes is None:
            pooled.reference_changes = xp.zeros_like(pooled.changes)
        pooled.reference_changes += xp.asarray(residuals.reference_changes)
