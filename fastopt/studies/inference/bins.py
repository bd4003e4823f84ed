"""Squared deviations, kept in enough detail for intervals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.studies.inference.confidence import Evidence
from fastopt_kernels.arrays import Array

BINS = 256


class Bins:
    """Independent units, dealt in turn into a fixed number of bins that can be resampled later.

    A *series* is one variance.

    Attributes:
        sums: For each bin and series, the sum of the squared deviations.
        counts: The samples in each bin.
        squares: For each series, the sum of the fourth powers.
    """

    def __init__(self, series: int) -> None:
        self.sums = np.zeros((BINS, series))
        self.counts = np.zeros(BINS)
        self.squares = np.zeros(series)

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    def deal(self, units: Array, spreads: Array) -> None:
        """Take in (series, k) squared deviations, given the number of each one's unit."""
        bins = units % BINS
        self.sums += np.transpose([np.bincount(bins, series, BINS) for series in spreads])
        self.counts += np.bincount(bins, minlength=BINS)
        self.squares += np.einsum("ij,ij->i", spreads, spreads)

    def add_unit(self, unit: int, spreads: Array) -> Array:
        """Take in one unit's (series, k) squared deviations from its mean. Return its variances."""
        k = spreads.shape[1]
        variances = np.add.reduce(spreads, 1) / (k - 1)
        self.sums[unit % BINS] += k * variances
        self.counts[unit % BINS] += k
        self.squares += np.add.reduce(spreads * spreads, 1) * (k / max(k - 1, 1)) ** 2
        return variances

    def merge(self, other: Bins) -> None:
        self.sums += other.sums
        self.counts += other.counts
        self.squares += other.squares

    def evidence(self, values: Sequence[float] | None = None) -> list[Evidence]:
        """Each series, with the bins as its units. Its value is by default their mean."""
        used, totals = self.counts > 0, self.sums.sum(axis=0)
        effective = np.where(totals != 0, totals**2 / self.squares, np.nan)
        means = totals / self.count if values is None else values
        return [
            Evidence(float(value), units, self.counts[used], float(samples))
            for value, units, samples in zip(means, self.sums[used].T, effective, strict=True)
        ]

    def scaled_to(self, evidence: Sequence[Evidence]) -> Bins:
        """A copy in which each series has exactly that value for its mean."""
        values = [each.value for each in evidence]
        bins, totals = Bins(len(values)), self.sums.sum(axis=0)
        factors = np.where(totals > 0, np.multiply(values, self.count) / totals, 1)
        bins.sums, bins.squares = self.sums * factors, self.squares * factors**2
        bins.counts = self.counts.copy()
        return bins

    def state_dict(self) -> dict[str, Any]:
        return {
            "bins": self.sums.copy(),
            "bin_counts": self.counts.copy(),
            "squares": self.squares.copy(),
        }

    @classmethod
    def from_state(cls, saved: SavedFields, series: int) -> Bins:
        bins = cls(series)
        bins.sums[:] = saved.array("bins", shape=bins.sums.shape)
        bins.counts[:] = saved.array("bin_counts", shape=bins.counts.shape)
        bins.squares[:] = saved.array("squares", shape=bins.squares.shape)
        return bins
