"""Running sums over samples at many points, each with a mean of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.samples import require_same_parts
from fastopt.studies.batch import Batch
from fastopt.studies.inference.bins import BINS
from fastopt.studies.inference.lengths import unbiased_square
from fastopt.studies.inference.moments import Moments, saved_moments
from fastopt.studies.inference.residuals import Residuals
from fastopt.studies.inference.sizes import StepLengths
from fastopt.studies.inference.sums import RunningSums
from fastopt_kernels.arrays import Array, namespace, to_host
from fastopt_kernels.interface.moments import RowSums


class PathSums(RunningSums):
    """Samples along a path, where each step is an independent unit.

    Attributes:
        variance_sum: Each component's variance, summed over the steps.
        signal_sum: The squared length of the mean gradient, less its noise, summed likewise.
        lengths: For each bin of steps, the fields of `StepLengths`. None if the first steps, from
            an older checkpoint, lack them.
        residuals: The moments of estimator − reference, over all the steps.
        groups: If batched, two moments of each step's sum of residuals over √k. For independent
            rows, that has the variance of a row.
        reference_size: Each component of the reference, in magnitude, summed over the samples.
        reference_changes: `changes` for the reference, if that is an estimator.
    """

    def __init__(self, layout: Layout, parts: Sequence[str]) -> None:
        super().__init__(layout, parts)
        self.variance_sum, self.signal_sum = layout.xp.zeros(self.size), 0.0
        self.lengths: Array | None = np.zeros((BINS, len(StepLengths._fields)))
        self.residuals: Moments | None = None
        self.groups: Moments | None = None
        self.reference_size = layout.xp.zeros(self.size)
        self.reference_changes: Array | None = None

    def add(self, batch: Batch, exact: Array | None, reference: Batch | None, step: int) -> Array:
        """Take in one step's samples, and return each series' value at that step."""
        against = exact if reference is None else reference.samples.total
        rows, *parts = self._begin(batch, against)
        k, table = len(rows), Moments.empty(self.size, namespace(rows)).table

        def measure(rows: Array, target: Array | None = None) -> RowSums:
            return Moments(0, table).add(rows, target)

        whole = Moments(0, table).add(rows, exact, self.edges, self.changes)
        self.variance_sum += table[2] / (k - 1)  # The origin is the step's mean.
        self.signal_sum += unbiased_square(whole.mean_square, whole, k)

        spreads = []
        for sums in (whole, *map(measure, parts)):
            norms = np.sqrt(sums.squares)
            norms -= norms[0]  # So that a constant has a variance of exactly zero.
            norms -= np.add.reduce(norms) / k
            spreads += [sums.spreads / self.size, norms * norms]
        variances = self.bins.add_unit(step, np.array(spreads))
        if self.leaf_bins is not None:
            self.leaf_bins.add_unit(step, whole.leaf_spreads)
        if self.step_bins is not None and batch.step_means is not None:
            step_spreads = measure(batch.step_means).spreads / self.size
            self.step_bins.add_unit(step, step_spreads[None])
        lengths = _lengths(batch, whole, exact, reference, measure)
        if self.lengths is not None and lengths is not None:
            self.lengths[step % BINS] += lengths
        if against is not None:
            self._add_residuals(rows - against)
        if reference is not None:
            self.reference_size += abs(reference.samples.total).sum(axis=0)
            if self.reference_changes is None:
                self.reference_changes = namespace(rows).zeros_like(self.changes)
            Moments(0, table).add(against, changes=self.reference_changes)
        elif exact is not None:
            self.reference_size += abs(exact) * k
        return variances

    def merge(self, other: PathSums) -> None:
        """Take in independent points."""
        require_same_parts(self.parts, other.parts)
        for own, theirs in [
            (self.bins, other.bins),
            (self.leaf_bins, other.leaf_bins),
            (self.step_bins, other.step_bins),
        ]:
            if own and theirs:
                own.merge(theirs)
        for moments, others in [(self.residuals, other.residuals), (self.groups, other.groups)]:
            if moments and others:
                moments.merge(others)
        self.cost += other.cost
        self.in_float32 &= other.in_float32
        self.variance_sum += other.variance_sum
        self.signal_sum += other.signal_sum
        self.reference_size += other.reference_size
        self.changes += other.changes
        if self.reference_changes is not None and other.reference_changes is not None:
            self.reference_changes += other.reference_changes

    def for_bias_test(self) -> Residuals | None:
        if self.residuals is None:
            return None
        moments, sizes = self.residuals.on_host(), to_host(self.reference_size)
        return Residuals(
            moments,
            moments.mean,
            self.groups and self.groups.on_host(),
            group_rows=1,
            reference_size=lambda components: sizes[components] / moments.count,
            changes=to_host(self.changes),
            reference_changes=to_host(self.reference_changes),
            in_float32=self.in_float32,
        )

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "variance_sum": self.variance_sum,
            "signal_sum": np.array(self.signal_sum),
            "lengths": self.lengths,
            "residual_table": self.residuals and self.residuals.saved(),
            "group_table": self.groups and self.groups.saved(),
            "reference_size": self.reference_size,
            "reference_changes": self.reference_changes,
        }

    def _add_residuals(self, rows: Array) -> None:
        xp = namespace(rows)
        self.residuals = self.residuals or Moments.empty(self.size, xp)
        self.residuals.add(rows)
        if self.step_bins is not None:
            self.groups = self.groups or Moments.empty(self.size, xp, powers=2)
            self.groups.add_row(rows.sum(0, np.float64) / math.sqrt(len(rows)))

    def _load(self, saved: SavedFields, layout: Layout) -> None:
        super()._load(saved, layout)
        saved, xp = saved.completed("studies.path_sums"), layout.xp

        def vector(key: str, dtype: Any = np.float64) -> Array:
            return xp.asarray(saved.array(key, shape=(self.size,)).astype(dtype))

        self.variance_sum, self.reference_size = vector("variance_sum"), vector("reference_size")
        self.signal_sum = float(saved.array("signal_sum", shape=()))
        shape = (BINS, len(StepLengths._fields))
        self.lengths = None if saved["lengths"] is None else saved.array("lengths", shape=shape)
        self.residuals = saved_moments(saved, "residual_table", self.size, xp)
        self.groups = saved_moments(saved, "group_table", self.size, xp, powers=2)
        self._load_changes(saved, self.residuals)
        if saved["reference_changes"] is not None:
            self.reference_changes = vector("reference_changes", np.float32)


def _lengths(
    batch: Batch,
    whole: RowSums,
    exact: Array | None,
    reference: Batch | None,
    measure: Callable[..., RowSums],
) -> StepLengths | None:
    """One step's, if it has independent samples or calls. `whole` has measured its samples."""
    rows, sums = batch.samples.total, whole
    if batch.halves is not None:
        rows, sums = batch.halves, measure(batch.halves, exact)
    elif len(rows) < 2 or (batch.step_rows and not batch.first_is_apart):
        return None

    def squared_length(sums: RowSums, *, about_target: bool = False) -> float:
        square, k = sums.error_square if about_target else sums.mean_square, len(rows)
        if not batch.first_is_apart:
            return unbiased_square(square, sums, k)
        # The inner product of the first row with the mean of the others.
        along = (sums.along_error if about_target else sums.along_mean).item(0)
        return float(square + ((k - 2) * along - sums.spreads.item(0)) / (k - 1))

    bias = truth = 0.0
    if exact is not None:
        bias, truth = squared_length(sums, about_target=True), float((exact * exact).sum())
    elif reference is not None:
        others = reference.samples.total if reference.halves is None else reference.halves
        bias, truth = (squared_length(measure(each)) for each in (rows - others, others))
    return StepLengths(whole.variance, squared_length(sums), bias, truth, 1)
