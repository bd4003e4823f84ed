"""Moments of a stream of vectors, in memory that does not grow with the stream."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastopt._backend import backend_for
from fastopt._state.fields import SavedFields
from fastopt_kernels.arrays import Array, to_host
from fastopt_kernels.interface.moments import MOMENTS, RowSums


@dataclass(eq=False)
class Moments:
    """Each component's first four moments, on the samples' device. Read them `on_host`.

    Attributes:
        table: An origin, then Σ(value − origin)ᵖ for p from 1 to 4. The origin is the mean of the
            first rows seen, so that a large mean cancels nothing.
        changes: In how many samples each component was seen to move.
    """

    count: int
    table: Array
    changes: Array

    @classmethod
    def empty(cls, size: int, xp: Any = np) -> Moments:
        return cls(0, xp.empty((5, size)), xp.zeros(size, np.float32))

    @classmethod
    def from_saved(cls, saved: Array, xp: Any = np) -> Moments:
        """The inverse of `saved`. A component that ever varied is taken to have always done so."""
        count = int(saved[0, 0])
        table = np.vstack([saved[5], saved[1:5]])
        changes = np.where(table[2] > 0, count, 0).astype(np.float32)
        return cls(count, xp.asarray(table), xp.asarray(changes))

    def saved(self) -> Array:
        """Six rows: the power sums for p from 0 to 4, and then the origin."""
        table = to_host(self.table)
        return np.vstack([np.full_like(table[0], self.count), table[1:], table[0]])

    def on_host(self) -> Moments:
        return Moments(self.count, to_host(self.table), to_host(self.changes))

    def columns(self, which: Array | slice) -> Moments:
        return Moments(self.count, self.table[:, which], self.changes[which])

    @property
    def mean(self) -> Array:
        mean = self.table[1] / self.count
        mean += self.table[0]
        return mean

    @property
    def variance(self) -> Array:
        """The unbiased variance, which is NaN for a single row."""
        variance = self.table[1] / -self.count  # The rest is in place, as it may be very long.
        variance *= self.table[1]
        variance += self.table[2]
        np.maximum(variance, 0, out=variance)
        variance /= self.count - 1 or math.nan
        return variance

    @property
    def skewness(self) -> Array:
        return math.sqrt(self.count) * self._central_sum(3) / self._central_sum(2) ** 1.5

    @property
    def kurtosis(self) -> Array:
        """The fourth central moment over the square of the second: 3 for a normal distribution."""
        return self.count * self._central_sum(4) / self._central_sum(2) ** 2

    def add(
        self,
        rows: Array,
        target: Array | None = None,
        edges: tuple[int, ...] | None = None,
        first: int = 0,
    ) -> RowSums:
        """Take in `rows[first:]` of a (k, size) array. The arguments are the kernel's."""
        kernels = MOMENTS.on(backend_for(on_device=type(rows) is not np.ndarray))
        target = self.table[0] if target is None else target
        by_leaf = kernels.accumulate(
            rows, first, self.count, self.table, self.changes, target, edges or (0, rows.shape[1])
        )
        self.count += len(rows) - first
        return RowSums(by_leaf)

    def measure(self, rows: Array, target: Array | None = None) -> RowSums:
        """Forget all that was seen, and `add` these rows."""
        self.count = 0
        return self.add(rows, target)

    def merge(self, other: Moments) -> None:
        """Take in all that another has seen."""
        if self.count:
            offset = self.table[0] - other.table[0]
            for power in range(1, 5):
                self.table[power] += other._sum_about(offset, power)
        else:
            self.table[...] = other.table
        self.count += other.count
        self.changes += other.changes

    def _central_sum(self, power: int) -> Array:
        return self._sum_about(self.table[1] / self.count, power)

    def _sum_about(self, offset: Array, power: int) -> Array:
        """Σ(value − origin − offset)^power, by the binomial theorem and Horner's rule."""
        total: Array = self.count
        for lower in range(1, power + 1):
            total = math.comb(power, lower) * self.table[lower] - offset * total
        return total


def saved_moments(saved: SavedFields, key: str, size: int, xp: Any) -> Moments | None:
    """The moments under a key of a checkpoint, if it has any there."""
    table = None if saved[key] is None else saved.array(key, shape=(6, size))
    return Moments.from_saved(table, xp) if table is not None and table[0, 0] else None
