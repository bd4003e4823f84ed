"""Running totals for one estimator. Their size does not depend on the number of samples."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.stochastic.samples import require_same_parts
from fastopt.stochastic.statistics import gradient_stats
from fastopt.studies.drawing import Batch
from fastopt.studies.inference.intervals import Evidence
from fastopt.studies.inference.moments import Moments
from fastopt_kernels.arrays import Array

BINS = 256


class AbstractTally:
    """Sums of squared deviations, kept in enough detail for intervals.

    A *series* is one variance: `mean_variance` then `norm_variance`, first of the whole gradient
    and then of each part. Samples are dealt in turn into a fixed number of bins, which are
    independent and so can be resampled later.
    """

    def __init__(self, size: int, parts: Sequence[str]) -> None:
        self.size = size
        self.parts = sorted(parts)  # The same order in every replicate, however each lists them.
        series = 2 * (1 + len(self.parts))
        self.bins = np.zeros((BINS, series))
        self.bin_counts = np.zeros(BINS)
        self.squares = np.zeros(series)
        self.cost = np.zeros((2, 2))
        self.residual_table = Moments.empty(size).table
        self.reference_size = np.zeros(size)

    @property
    def count(self) -> int:
        return int(self.bin_counts.sum())

    @property
    def residuals(self) -> Moments:
        """The moments of estimator − reference."""
        return Moments(self.residual_table)

    @property
    def seconds_per_sample(self) -> float:
        """The time in the estimator. First calls may import or compile, so are a last resort."""
        seconds, samples = self.cost[1] if self.cost[1, 1] else self.cost[0]
        return float(seconds / samples)

    def evidence(self, series: int, value: float) -> Evidence:
        """A series, with the bins as its units."""
        used = self.bin_counts > 0
        units = self.bins[used, series]
        effective = units.sum() ** 2 / self.squares[series] if units.any() else np.nan
        return Evidence(value, units, self.bin_counts[used], float(effective))

    def state_dict(self) -> dict[str, Any]:
        return {"parts": list(self.parts)} | {
            name: array.copy() for name, array in self._arrays().items()
        }

    @classmethod
    def from_state(cls, saved: SavedFields, size: int) -> Self:
        tally = cls(size, saved["parts"])
        for name, array in tally._arrays().items():
            array[...] = saved.array(name, shape=array.shape, dtype=array.dtype)
        return tally

    def _arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def _begin(self, batch: Batch, reference: Array | None) -> list[Array]:
        """Take in a batch's cost and residuals, and return its rows: the whole, then each part.

        The reference is one exact gradient, or a row for each sample.
        """
        total, parts = batch.samples
        require_same_parts(self.parts, parts)
        self.cost += batch.cost
        if reference is not None:
            self.residuals.add(total - reference)
            sizes = np.abs(reference)
            self.reference_size += sizes * len(total) if sizes.ndim == 1 else sizes.sum(axis=0)
        return [total, *(parts[name] for name in self.parts)]


class PointTally(AbstractTally):
    """Samples from one distribution. Each sample goes to the next bin."""

    def __init__(self, size: int, parts: Sequence[str]) -> None:
        super().__init__(size, parts)
        self.vector_tables = np.stack([Moments.empty(size).table] * (1 + len(self.parts)))
        self.norm_tables = np.stack([Moments.empty(1).table] * (1 + len(self.parts)))

    @property
    def moments(self) -> list[Moments]:
        """The moments behind each series."""
        pairs = zip(self.vector_tables, self.norm_tables, strict=True)
        return [Moments(table) for pair in pairs for table in pair]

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


class PathTally(AbstractTally):
    """Samples along a path, where each step has a mean of its own. Each step goes to the next bin.

    Attributes:
        variance_sum: Each component's variance, summed over the steps.
        signal_sum: The squared length of the mean gradient, less its noise, summed likewise.
    """

    def __init__(self, size: int, parts: Sequence[str]) -> None:
        super().__init__(size, parts)
        self.variance_sum = np.zeros(size)
        self.signal_sum = np.zeros(())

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

    def merge(self, other: PathTally) -> None:
        """Take in an independent replicate."""
        require_same_parts(self.parts, other.parts)
        self.residuals.merge(other.residuals)
        for name, array in self._arrays().items():
            if array is not self.residual_table:
                array += getattr(other, name)


def signal(mean: Array, mean_variance: float, k: int) -> float:
    """An unbiased estimate of ‖E g‖², from the mean of k samples."""
    return float(np.einsum("i,i", mean, mean)) - len(mean) * mean_variance / k


def _norms(rows: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _mean_squares(rows: Array) -> Array:
    return np.einsum("ij,ij->i", rows, rows) / rows.shape[1]
