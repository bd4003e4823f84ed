"""Running sums over samples from one distribution."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.stochastic.layout import Layout
from fastopt.studies.batch import Batch
from fastopt.studies.inference.lengths import NoiseShape, Spread, SquaredLength
from fastopt.studies.inference.moments import Moments, blocks, saved_moments
from fastopt.studies.inference.sums import RunningSums
from fastopt_kernels.arrays import Array, namespace
from fastopt_kernels.interface.moments import RowSums


class VectorSums:
    """The moments of an estimator's samples, or of their differences from another's.

    Attributes:
        calls: If batched, two moments of the calls' means. Only those are surely independent.
    """

    def __init__(self, rows: Moments) -> None:
        self.rows = rows
        self.calls: Moments | None = None
        self._about_zero, self._about_target = NoiseShape(), NoiseShape()
        self._latest_call: Array | None = None  # A chunk may have no other call to pair with.

    def add_noise(self, sums: RowSums, target: Array | None, first: int = 0) -> None:
        """Take in what was measured of the latest independent vectors: calls' means, or rows."""
        n = (self.calls or self.rows).count
        self._about_zero.add(sums, n, first, about_target=False)
        if target is not None:
            self._about_target.add(sums, n, first, about_target=True)

    def add_calls(self, means_in: Callable[[slice], Array], target: Array | None) -> Array:
        """Take in calls' means. Return each one's squared distance from the mean of all."""
        xp, size = namespace(self.rows.table), self.rows.table.shape[1]
        first = int(self._latest_call is not None)
        if self._latest_call is None:
            self._latest_call = xp.empty((1, size))
        latest = self._latest_call

        def after_latest(block: slice) -> Array:
            means = means_in(block)
            rows = xp.concatenate([latest[:, block], means]) if first else means
            latest[:, block] = means[-1:]
            return rows

        self.calls = self.calls or Moments.empty(size, xp, powers=2)
        sums = self.calls.add_by_blocks(after_latest, target, first)
        self.add_noise(sums, target, first)
        return sums.spreads[first:]

    def on_host(self, batched: bool) -> VectorSums:
        """A copy to be read. If the only call was cut short, it stands for itself."""
        other = copy.copy(self)
        other.rows, other.calls = self.rows.on_host(), self.calls and self.calls.on_host()
        if batched and other.calls is None:
            other.calls = Moments(1, other.rows.table[:3])
        return other

    def squared_lengths(self, target: Array | None) -> tuple[SquaredLength, SquaredLength]:
        """That of the mean, and that of its distance from any target. Call it `on_host`."""
        moments, sums = self.calls or self.rows, np.zeros(4)
        for block in blocks(moments.table.shape[1]):
            some = moments.columns(block)
            mean, variance = some.mean, some.variance
            error = mean if target is None else mean - target[block]
            sums += [variance.sum(), *(np.einsum("i,i", v, v) for v in (variance, mean, error))]
        trace, diagonal, mean_square, error_square = sums.tolist()
        spread = Spread(moments.count, trace, diagonal)
        shape = self._about_zero if target is None else self._about_target
        return (
            self._about_zero.squared_length(mean_square, spread),
            shape.squared_length(error_square, spread),
        )

    def state_dict(self) -> dict[str, Any]:
        """All but `rows`."""
        shapes = [dataclasses.astuple(shape) for shape in (self._about_zero, self._about_target)]
        return {
            "call_table": self.calls and self.calls.saved(),
            "latest_call": self._latest_call,
            "noise_shapes": np.array(shapes),
        }

    def load(self, saved: SavedFields, layout: Layout) -> None:
        self.calls = saved_moments(saved, "call_table", layout.size, layout.xp, powers=2)
        if saved["latest_call"] is not None:
            latest = saved.array("latest_call", shape=(1, layout.size), dtype="float64")
            self._latest_call = layout.xp.asarray(latest)
        shapes = saved.array("noise_shapes", shape=(2, 5)).tolist()
        self._about_zero, self._about_target = (NoiseShape(*shape) for shape in shapes)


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
        units = self.count + np.arange(len(rows))
        call_rows = 0 if self.step_bins is None else batch.step_rows
        if call_rows:
            units //= call_rows
        whole = self.gradient.rows.add(rows, exact, self.edges, self.changes)
        found = [whole, *map(Moments.add, self.vectors[1:], parts)]
        spreads = []
        for sums, norms in zip(found, self.norms, strict=True):
            spreads += [sums.spreads / self.size, norms.add(np.sqrt(sums.squares)[:, None]).spreads]
        self.bins.deal(units, np.array(spreads))
        if self.leaf_bins is not None:
            self.leaf_bins.deal(units, whole.leaf_spreads)
        if self.step_bins is None:
            self.gradient.add_noise(whole, exact)
        elif len(rows) >= call_rows:
            calls = self.gradient.add_calls(lambda block: _means(rows[:, block], call_rows), exact)
            self.step_bins.deal(units[0] + np.arange(len(calls)), calls[None] / self.size)
        if reference is not None:
            self._add_differences(rows, reference.samples.total, call_rows)

    def state_dict(self) -> dict[str, Any]:
        differences = self.differences
        return super().state_dict() | {
            "vector_tables": np.stack([moments.saved() for moments in self.vectors]),
            "norm_tables": np.stack([moments.saved() for moments in self.norms]),
            "gradient": self.gradient.state_dict(),
            "residual_table": differences and differences.rows.saved(),
            "differences": differences and differences.state_dict(),
        }

    def _add_differences(self, rows: Array, others: Array, call_rows: int) -> None:
        def differences(block: slice) -> Array:
            return rows[:, block] - others[:, block]

        self.differences = self.differences or VectorSums(Moments.empty(self.size, namespace(rows)))
        sums = self.differences.rows.add_by_blocks(differences)
        if not call_rows:
            self.differences.add_noise(sums, None)
        elif len(rows) >= call_rows:
            self.differences.add_calls(lambda block: _means(differences(block), call_rows), None)

    def _load(self, saved: SavedFields, layout: Layout) -> None:
        super()._load(saved, layout)
        saved, channels, xp = saved.completed("studies.point_sums"), len(self.vectors), layout.xp
        vectors = saved.array("vector_tables", shape=(channels, 6, self.size))
        self.vectors = [Moments.from_saved(table, xp) for table in vectors]
        norms = saved.array("norm_tables", shape=(channels, 6, 1))
        self.norms = [Moments.from_saved(table) for table in norms]
        self._load_changes(saved, self.vectors[0])
        self.gradient = VectorSums(self.vectors[0])
        if saved["gradient"] is not None:
            self.gradient.load(saved.section("gradient"), layout)
        else:  # Without the calls' means, the rows count as independent.
            self.step_bins = None
        if rows := saved_moments(saved, "residual_table", self.size, xp):
            self.differences = VectorSums(rows)
            if saved["differences"] is not None:
                self.differences.load(saved.section("differences"), layout)


def _means(rows: Array, call_rows: int) -> Array:
    """The mean of each whole call."""
    calls = len(rows) // call_rows
    return rows[: calls * call_rows].reshape(calls, call_rows, -1).sum(1, np.float64) / call_rows
