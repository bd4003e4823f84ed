"""Running sums over one estimator's samples. Their size does not depend on the number of those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.stochastic.samples import require_same_parts
from fastopt.stochastic.statistics import gradient_stats
from fastopt.studies.batch import Batch, Cost
from fastopt.studies.inference.confidence import Evidence
from fastopt.studies.inference.moments import Moments
from fastopt.studies.inference.residuals import Residuals, saved_floats
from fastopt_kernels.arrays import Array

BINS = 256


class RunningSums:
    """Sums of squared deviations, kept in enough detail for intervals.

    A *series* is one variance: `mean_variance` then `norm_variance`, first of the whole gradient
    and then of each part. Samples are dealt in turn into a fixed number of bins, which are
    independent and so can be resampled later.

    Attributes:
        bins: For each bin and series, the sum of the squared deviations.
        squares: For each series, the sum of their squares.
    """

    def __init__(self, size: int, parts: Sequence[str]) -> None:
        self.size = size
        self.parts = sorted(parts)  # The same order in every replicate, however each lists them.
        series = 2 * (1 + len(self.parts))
        self.bins = np.zeros((BINS, series))
        self.bin_counts = np.zeros(BINS)
        self.squares = np.zeros(series)
        self.cost = Cost()
        self.residuals = Residuals(size)

    @property
    def count(self) -> int:
        return int(self.bin_counts.sum())

    def evidence(self, series: int, value: float) -> Evidence:
        """A series, with the bins as its units."""
        used = self.bin_counts > 0
        units = self.bins[used, series]
        effective = units.sum() ** 2 / self.squares[series] if units.any() else np.nan
        return Evidence(value, units, self.bin_counts[used], float(effective))

    def state_dict(self) -> dict[str, Any]:
        cost = self.cost
        return self.residuals.state_dict() | {
            "parts": list(self.parts),
            "bins": self.bins.copy(),
            "bin_counts": self.bin_counts.copy(),
            "squares": self.squares.copy(),
            "cost": np.array(
                [[cost.seconds, cost.samples], [cost.warm_seconds, cost.warm_samples]]
            ),
        }

    @classmethod
    def from_state(cls, saved: SavedFields, size: int) -> Self:
        sums = cls(size, saved["parts"])
        sums._load(saved)
        return sums

    def _load(self, saved: SavedFields) -> None:
        self.bins = saved_floats(saved, "bins", self.bins.shape)
        self.bin_counts = saved_floats(saved, "bin_counts", (BINS,))
        self.squares = saved_floats(saved, "squares", self.squares.shape)
        self.cost = Cost(*saved_floats(saved, "cost", (2, 2)).ravel().tolist())
        self.residuals.load(saved)

    def _begin(self, batch: Batch, reference: Array | None) -> list[Array]:
        """Take in a batch's cost and residuals, and return its rows: the whole, then each part."""
        total, parts = batch.samples
        require_same_parts(self.parts, parts)
        self.cost += batch.cost
        if reference is not None:
            self.residuals.add(total, reference)
        return [total, *(parts[name] for name in self.parts)]


class PointSums(RunningSums):
    """Samples from one distribution. Each sample goes to the next bin.

    Attributes:
        moments: Those behind each series: of the vectors, and of their norms.
    """

    def __init__(self, size: int, parts: Sequence[str]) -> None:
        super().__init__(size, parts)
        self.moments = [Moments.empty(width) for width in (size, 1) * (1 + len(parts))]

    def add(self, batch: Batch, reference: Array | None) -> None:
        channels = self._begin(batch, reference)
        values = [each for rows in channels for each in (rows, _norms(rows)[:, None])]
        spreads = np.empty((len(channels[0]), len(values)))
        for series, (rows, moments) in enumerate(zip(values, self.moments, strict=True)):
            moments.add(rows)
            spreads[:, series] = _mean_squares(rows - moments.mean)
        places = (self.count + np.arange(len(spreads))) % BINS
        np.add.at(self.bins, places, spreads)
        np.add.at(self.bin_counts, places, 1)
        self.squares += (spreads * spreads).sum(axis=0)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "vector_tables": np.stack([moments.table() for moments in self.moments[0::2]]),
            "norm_tables": np.stack([moments.table() for moments in self.moments[1::2]]),
        }

    def _load(self, saved: SavedFields) -> None:
        super()._load(saved)
        vectors = saved_floats(saved, "vector_tables", (1 + len(self.parts), 6, self.size))
        norms = saved_floats(saved, "norm_tables", (1 + len(self.parts), 6, 1))
        pairs = zip(vectors, norms, strict=True)
        self.moments = [Moments.from_table(table) for pair in pairs for table in pair]


class PathSums(RunningSums):
    """Samples along a path, where each step has a mean of its own. Each step goes to the next bin.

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
        k = len(batch.samples.total)
        spreads = np.empty((len(self.squares), k))
        variances = np.empty(len(self.squares))
        for channel, rows in enumerate(self._begin(batch, reference)):
            stats, norms = gradient_stats(rows), _norms(rows)
            variances[2 * channel : 2 * channel + 2] = stats.mean_variance, stats.norm_variance
            spreads[2 * channel] = _mean_squares(rows - stats.mean)
            spreads[2 * channel + 1] = (norms - norms.sum() / k) ** 2
            if channel == 0:
                self.variance_sum += stats.variance
                self.signal_sum += signal(stats.mean, stats.mean_variance, k)
        spreads *= k / max(k - 1, 1)
        self.bins[step % BINS] += k * variances
        self.bin_counts[step % BINS] += k
        self.squares += (spreads * spreads).sum(axis=1)
        return variances

    def merge(self, other: PathSums) -> None:
        """Take in an independent replicate."""
        require_same_parts(self.parts, other.parts)
        self.bins += other.bins
        self.bin_counts += other.bin_counts
        self.squares += other.squares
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
        self.variance_sum = saved_floats(saved, "variance_sum", (self.size,))
        self.signal_sum = float(saved_floats(saved, "signal_sum", ()))


def signal(mean: Array, mean_variance: float, k: int) -> float:
    """An unbiased estimate of ‖E g‖², from the mean of k samples."""
    return float(np.einsum("i,i", mean, mean)) - len(mean) * mean_variance / k


def _norms(rows: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _mean_squares(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows) / rows.shape[1]
