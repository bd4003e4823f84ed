"""Squared deviations, kept in enough detail for intervals."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.studies.inference.confidence import Evidence
from fastopt_kernels.arrays import Array

_BINS = 256


class Bins:
    """Independent units, dealt in turn into a fixed number of bins that can be resampled later.

    A *series* is one variance.

    Attributes:
        sums: For each bin and series, the sum of the squared deviations.
        counts: The samples in each bin.
        squares: For each series, the sum of the fourth powers.
    """

    def __init__(self, series: int) -> None:
        self.sums = np.zeros((_BINS, series))
        self.counts = np.zeros(_BINS)
        self.squares = np.zeros(series)

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    def deal(self, units: Array, spreads: Array) -> None:
        """Take in (k, series) squared deviations, given the number of each row's unit."""
        bins = units % _BINS
        self.sums += np.transpose([np.bincount(bins, series, _BINS) for series in spreads.T])
        self.counts += np.bincount(bins, minlength=_BINS)
        self.squares += np.einsum("ij,ij->j", spreads, spreads)

    def add_unit(self, unit: int, variances: Array, spreads: Array) -> None:
        """Take in one unit's variances, and its (series, k) squared deviations from its mean."""
        k = spreads.shape[1]
        self.sums[unit % _BINS] += k * variances
        self.counts[unit % _BINS] += k
        self.squares += ((spreads * (k / max(k - 1, 1))) ** 2).sum(axis=1)

    def merge(self, other: Bins) -> None:
        self.sums += other.sums
        self.counts += other.counts
        self.squares += other.squares

    def evidence(self, series: int, value: float) -> Evidence:
        """A series, with the bins as its units."""
        used = self.counts > 0
        units = self.sums[used, series]
        effective = units.sum() ** 2 / self.squares[series] if units.any() else np.nan
        return Evidence(value, units, self.counts[used], float(effective))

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
