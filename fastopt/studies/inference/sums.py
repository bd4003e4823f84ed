"""Running sums over one estimator's samples. Their size does not depend on the number of those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fastopt._backend import backend_for
from fastopt._state.fields import SavedFields
from fastopt.stochastic.drawing import Cost
from fastopt.stochastic.samples import require_same_parts
from fastopt.studies.batch import Batch
from fastopt.studies.inference.bins import Bins
from fastopt.studies.inference.moments import Moments
from fastopt.studies.inference.residuals import Residuals
from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.statistics import STATISTICS


class RunningSums:
    """What the sums at a point and along a path share.

    Attributes:
        bins: Of `mean_variance` then `norm_variance`, first for the whole and then for each part.
        step_bins: Of `step_variance`, if it has been measured from the first sample on.
    """

    def __init__(self, size: int, parts: Sequence[str]) -> None:
        self.size = size
        self.parts = sorted(parts)  # The same order in every replicate, however each lists them.
        self.bins = Bins(2 * (1 + len(parts)))
        self.step_bins: Bins | None = None
        self.cost = Cost()
        self.residuals = Residuals(size)

    @property
    def count(self) -> int:
        return self.bins.count

    def state_dict(self) -> dict[str, Any]:
        cost = self.cost
        costs = [[cost.seconds, cost.samples], [cost.warm_seconds, cost.warm_samples]]
        return {
            "parts": list(self.parts),
            "cost": np.array(costs),
            "step_bins": self.step_bins and self.step_bins.state_dict(),
            **self.bins.state_dict(),
            **self.residuals.state_dict(),
        }

    @classmethod
    def from_state(cls, saved: SavedFields, size: int) -> Self:
        sums = cls(size, saved["parts"])
        sums._load(saved.completed("studies.sums"))
        return sums

    def _load(self, saved: SavedFields) -> None:
        self.bins = Bins.from_state(saved, len(self.bins.squares))
        if saved["step_bins"] is not None:
            self.step_bins = Bins.from_state(saved.section("step_bins"), 1)
        self.cost = Cost(*saved.array("cost", shape=(2, 2)).ravel().tolist())
        self.residuals.load(saved)

    def _begin(self, batch: Batch) -> list[Array]:
        """Take in a batch's cost, and return its rows: the whole, then each part."""
        total, parts = batch.samples
        require_same_parts(self.parts, parts)
        self.cost += batch.cost
        if batch.step_means is not None and self.step_bins is None and not self.count:
            self.step_bins = Bins(1)
        return [total, *(parts[name] for name in self.parts)]


class PointSums(RunningSums):
    """Samples from one distribution. Each call of the estimator is an independent unit.

    Attributes:
        moments: Those behind each series: of the vectors, and of their norms.
        step_moments: Those of the calls' means.
    """

    def __init__(self, size: int, parts: Sequence[str]) -> None:
        super().__init__(size, parts)
        self.moments = [Moments.empty(width) for width in (size, 1) * (1 + len(parts))]
        self.step_moments: Moments | None = None

    def add(self, batch: Batch, reference: Array | None) -> None:
        channels = self._begin(batch)
        values = [each for rows in channels for each in (rows, _norms(rows)[:, None])]
        spreads = np.empty((len(channels[0]), len(values)))
        for series, (rows, moments) in enumerate(zip(values, self.moments, strict=True)):
            moments.add(rows)
            spreads[:, series] = _mean_squares(rows - moments.mean)
        units, whole_calls = self.count + np.arange(len(spreads)), None
        if self.step_bins is not None and (means := batch.step_means) is not None:
            units, whole_calls = units // batch.step_rows, (len(means), batch.step_rows)
            self.step_moments = self.step_moments or Moments.empty(self.size)
            if len(means):
                self.step_moments.add(means)
                step_spreads = _mean_squares(means - self.step_moments.mean)
                self.step_bins.deal(units[0] + np.arange(len(means)), step_spreads[:, None])
        self.bins.deal(units, spreads)
        if reference is not None:
            self.residuals.add(channels[0], reference, whole_calls)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "vector_tables": np.stack([moments.table() for moments in self.moments[0::2]]),
            "norm_tables": np.stack([moments.table() for moments in self.moments[1::2]]),
            "step_table": self.step_moments and self.step_moments.table(),
        }

    def _load(self, saved: SavedFields) -> None:
        super()._load(saved)
        vectors = saved.array("vector_tables", shape=(1 + len(self.parts), 6, self.size))
        norms = saved.array("norm_tables", shape=(1 + len(self.parts), 6, 1))
        pairs = zip(vectors, norms, strict=True)
        self.moments = [Moments.from_table(table) for pair in pairs for table in pair]
        if self.step_bins is not None:
            self.step_moments = Moments.from_table(saved.array("step_table", shape=(6, self.size)))


class PathSums(RunningSums):
    """Samples along a path, where each step has a mean of its own and is an independent unit.

    Attributes:
        variance_sum: Each component's variance, summed over the steps.
        signal_sum: The squared length of the mean gradient, less its noise, summed likewise.
    """

    def __init__(self, size: int, parts: Sequence[str]) -> None:
        super().__init__(size, parts)
        self.variance_sum = np.zeros(size)
        self.signal_sum = 0.0

    def add(self, batch: Batch, reference: Array | None, step: int) -> Array:
        """Take in one step's samples, and return each series' value at that step."""
        channels, k = self._begin(batch), len(batch.samples.total)
        spreads, variances = np.empty((2 * len(channels), k)), np.empty(2 * len(channels))
        kernels = STATISTICS.on(backend_for(on_device=False))
        for channel, rows in enumerate(channels):
            mean, variance, summary = kernels.gradient_stats(rows)
            norms = _norms(rows)
            variances[2 * channel : 2 * channel + 2] = summary
            spreads[2 * channel] = _mean_squares(rows - mean)
            spreads[2 * channel + 1] = (norms - norms.sum() / k) ** 2
            if channel == 0:
                self.variance_sum += variance
                self.signal_sum += signal(mean, float(summary[0]), k)
        self.bins.add_unit(step, variances, spreads)
        if self.step_bins is not None and (means := batch.step_means) is not None:
            means = means - means[0]  # So that a constant has a variance of exactly zero.
            spreads = _mean_squares(means - means.sum(axis=0) / len(means))
            self.step_bins.add_unit(step, spreads.sum() / (len(means) - 1), spreads[None])
        if reference is not None:
            self.residuals.add(channels[0], reference, (1, k) if self.step_bins else None)
        return variances

    def merge(self, other: PathSums) -> None:
        """Take in an independent replicate."""
        require_same_parts(self.parts, other.parts)
        self.bins.merge(other.bins)
        if self.step_bins and other.step_bins:
            self.step_bins.merge(other.step_bins)
        self.cost += other.cost
        self.residuals.merge(other.residuals)
        self.variance_sum += other.variance_sum
        self.signal_sum += other.signal_sum

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "variance_sum": self.variance_sum.copy(),
            "signal_sum": np.array(self.signal_sum),
        }

    def _load(self, saved: SavedFields) -> None:
        super()._load(saved)
        self.variance_sum[:] = saved.array("variance_sum", shape=(self.size,))
        self.signal_sum = float(saved.array("signal_sum", shape=()))


def signal(mean: Array, mean_variance: float, k: int) -> float:
    """An unbiased estimate of ‖E g‖², from the mean of k samples."""
    return float(np.einsum("i,i", mean, mean)) - len(mean) * mean_variance / k


def _norms(rows: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _mean_squares(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows) / rows.shape[1]
