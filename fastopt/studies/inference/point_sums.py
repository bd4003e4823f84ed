"""Running sums over samples from one distribution."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.stochastic.layout import Layout
from fastopt.studies.batch import Batch
from fastopt.studies.inference.lengths import NoiseShape
from fastopt.studies.inference.moments import Moments, saved_moments
from fastopt.studies.inference.sums import RunningSums
from fastopt_kernels.arrays import Array, namespace, to_host
from fastopt_kernels.interface.moments import RowSums


class VectorSums:
    """The moments of an estimator's samples, or of their differences from another's.

    Attributes:
        calls: If batched, the moments of the calls' means. Only those are surely independent.
        about_zero: For the squared length of the mean.
        about_target: For its squared distance from the exact gradient.
    """

    def __init__(self, rows: Moments) -> None:
        self.rows = rows
        self.calls: Moments | None = None
        self.about_zero, self.about_target = NoiseShape(), NoiseShape()
        self._latest_call: Array | None = None  # A chunk may have no other call to pair with.

    def add_rows(
        self, rows: Array, target: Array | None, edges: tuple[int, ...], *, batched: bool
    ) -> RowSums:
        sums = self.rows.add(rows, target, edges)
        if not batched:
            self._add_noise(sums, self.rows.count, 0, target)
        return sums

    def add_calls(self, means: Array, target: Array | None) -> Array:
        """Take in calls' means. Return each one's squared distance from the mean of all."""
        xp, first = namespace(means), int(self._latest_call is not None)
        self.calls = self.calls or Moments.empty(means.shape[1], xp)
        if first:
            means = xp.concatenate([self._latest_call, means])
        sums = self.calls.add(means, target, first=first)
        self._latest_call = means[-1:].copy()
        self._add_noise(sums, self.calls.count, first, target)
        return sums.spreads[first:]

    def state_dict(self) -> dict[str, Any]:
        """All but `rows`."""
        shapes = [dataclasses.astuple(shape) for shape in (self.about_zero, self.about_target)]
        return {
            "call_table": self.calls and self.calls.saved(),
            "latest_call": self._latest_call,
            "noise_shapes": np.array(shapes),
        }

    def load(self, saved: SavedFields, layout: Layout) -> None:
        self.calls = saved_moments(saved, "call_table", layout.size, layout.xp)
        if saved["latest_call"] is not None:
            latest = saved.array("latest_call", shape=(1, layout.size), dtype="float64")
            self._latest_call = layout.xp.asarray(latest)
        shapes = saved.array("noise_shapes", shape=(2, 5)).tolist()
        self.about_zero, self.about_target = (NoiseShape(*shape) for shape in shapes)

    def _add_noise(self, sums: RowSums, n: int, first: int, target: Array | None) -> None:
        self.about_zero.add(sums, n, first, about_target=False)
        if target is not None:
            self.about_target.add(sums, n, first, about_target=True)


class PointSums(RunningSums):
    """Samples at one point. Each call of the estimator is an independent unit.

    Attributes:
        differences: From the reference, if that is another estimator. An exact one only shifts
            the mean, and needs no sums of its own.
        vectors: The moments of the whole, and then of each part.
        norms: Those of their norms.
    """

    def __init__(self, layout: Layout, parts: Sequence[str]) -> None:
        super().__init__(layout, parts)
        self.vectors = [Moments.empty(layout.size, layout.xp) for _ in range(1 + len(parts))]
        self.norms = [Moments.empty(1) for _ in self.vectors]
        self.gradient = VectorSums(self.vectors[0])
        self.differences: VectorSums | None = None

    def add(self, batch: Batch, exact: Array | None, reference: Batch | None) -> None:
        """Take in a chunk of samples, with the exact gradient or the reference's chunk."""
        rows, *parts = self._begin(batch, exact if reference is None else reference.samples.total)
        units, batched = self.count + np.arange(len(rows)), self.step_bins is not None
        if batched:
            units //= batch.step_rows
        whole = self.gradient.add_rows(rows, exact, self.edges, batched=batched)
        found = [whole, *map(Moments.add, self.vectors[1:], parts)]
        spreads = []
        for sums, norms in zip(found, self.norms, strict=True):
            spreads += [sums.spreads / self.size, norms.add(np.sqrt(sums.squares)[:, None]).spreads]
        self.bins.deal(units, np.array(spreads))
        if self.leaf_bins is not None:
            self.leaf_bins.deal(units, whole.leaf_spreads)
        if self.step_bins is not None and batch.step_means is not None:
            call_spreads = self.gradient.add_calls(batch.step_means, exact) / self.size
            self.step_bins.deal(units[0] + np.arange(len(call_spreads)), call_spreads[None])
        if reference is not None:
            self._add_differences(batch, reference, batched)

    def state_dict(self) -> dict[str, Any]:
        differences = self.differences
        return super().state_dict() | {
            "vector_tables": np.stack([moments.saved() for moments in self.vectors]),
            "norm_tables": np.stack([moments.saved() for moments in self.norms]),
            "changes": to_host(self.vectors[0].changes).copy(),
            "gradient": self.gradient.state_dict(),
            "residual_table": differences and differences.rows.saved(),
            "differences": differences and differences.state_dict(),
        }

    def _add_differences(self, batch: Batch, reference: Batch, batched: bool) -> None:
        rows = batch.samples.total - reference.samples.total
        self.differences = self.differences or VectorSums(Moments.empty(self.size, namespace(rows)))
        self.differences.add_rows(rows, None, self.edges, batched=batched)
        if batched and batch.step_means is not None:
            self.differences.add_calls(batch.step_means - reference.step_means, None)

    def _load(self, saved: SavedFields, layout: Layout) -> None:
        super()._load(saved, layout)
        saved, channels, xp = saved.completed("studies.point_sums"), len(self.vectors), layout.xp
        vectors = saved.array("vector_tables", shape=(channels, 6, self.size))
        self.vectors = [Moments.from_saved(table, xp) for table in vectors]
        norms = saved.array("norm_tables", shape=(channels, 6, 1))
        self.norms = [Moments.from_saved(table) for table in norms]
        if saved["changes"] is not None:
            changes = saved.array("changes", shape=(self.size,)).astype(np.float32)
            self.vectors[0].changes = xp.asarray(changes)
        self.gradient = VectorSums(self.vectors[0])
        if saved["gradient"] is not None:
            self.gradient.load(saved.section("gradient"), layout)
        else:  # Without the calls' means, the rows count as independent.
            self.step_bins = None
        if rows := saved_moments(saved, "residual_table", self.size, xp):
            self.differences = VectorSums(rows)
            if saved["differences"] is not None:
                self.differences.load(saved.section("differences"), layout)
