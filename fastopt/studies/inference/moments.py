"""Moments of a stream of vectors, in memory that does not grow with the stream."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastopt._backend import backend_for
from fastopt._state.fields import SavedFields
from fastopt_kernels.arrays import Array, namespace, to_host
from fastopt_kernels.interface.moments import MOMENTS, RowSums

_NARROWEST_BLOCK = 1 << 14  # Components whose temporaries stay in a core's cache.
_MOST_BLOCKS = 32  # Each may wait for a device.


def blocks(size: int) -> list[slice]:
    """Runs of components. Working through them keeps temporaries small, as x may be huge."""
    width = max(_NARROWEST_BLOCK, -(-size // _MOST_BLOCKS))
    return [slice(start, start + width) for start in range(0, size, width)]


@dataclass(eq=False)
class Moments:
    """Each component's first moments, on the samples' device. Read them `on_host`.

    Attributes:
        table: An origin, then Σ(value − origin)ᵖ for p from 1 to 4, or to 2 where the variance is
            enough. The origin is the first rows' mean, so that a large mean cancels nothing.
    """

    count: int
    table: Array

    @classmethod
    def empty(cls, size: int, xp: Any = np, powers: int = 4) -> Moments:
        return cls(0, xp.empty((1 + powers, size)))

    @classmethod
    def from_saved(cls, saved: Array, xp: Any = np) -> Moments:
        return cls(int(saved[0, 0]), xp.asarray(np.vstack([saved[-1], saved[1:-1]])))

    def saved(self) -> Array:
        """The power sums from p = 0 on, and then the origin."""
        table = to_host(self.table)
        return np.vstack([np.full_like(table[0], self.count), table[1:], table[0]])

    def on_host(self) -> Moments:
        return Moments(self.count, to_host(self.table))

    def columns(self, which: Array | slice) -> Moments:
        return Moments(self.count, self.table[:, which])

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
        changes: Array | None = None,
        first: int = 0,
    ) -> RowSums:
        """Take in `rows[first:]` of a (k, size) array. The arguments are the kernel's."""
        size = rows.shape[1]
        kernels = MOMENTS.on(backend_for(on_device=type(rows) is not np.ndarray))
        target = self.table[0] if target is None else target
        changes = namespace(rows).zeros(size, np.float32) if changes is None else changes
        by_leaf = kernels.accumulate(
            rows, first, self.count, self.table, changes, target, edges or (0, size)
        )
        self.count += len(rows) - first
        return RowSums(by_leaf)

    def add_by_blocks(
        self, rows_in: Callable[[slice], Array], target: Array | None = None, first: int = 0
    ) -> RowSums:
        """`add` for rows that are computed a block at a time, and for a table of two powers."""
        sums, (height, size) = [], self.table.shape
        if height == 5 and size <= _NARROWEST_BLOCK:  # The kernel can work on the table itself.
            return self.add(rows_in(slice(None)), target, first=first)
        for block in blocks(size):
            rows, own = rows_in(block), self.table[:, block]
            some = Moments(self.count, namespace(rows).zeros((5, rows.shape[1])))
            if self.count:
                some.table[:height] = own
            sums.append(some.add(rows, None if target is None else target[block], first=first))
            own[...] = some.table[:height]
        self.count = some.count
        return RowSums(np.concatenate([each.by_leaf for each in sums]))

    def add_row(self, row: Array) -> None:
        """Take one row into a table of two powers."""
        if self.count:
            offset = row - self.table[0]
            self.table[1] += offset
            self.table[2] += offset * offset
        else:
            self.table[0], self.table[1:] = row, 0
        self.count += 1

    def merge(self, other: Moments) -> None:
        """Take in all that another has seen."""
        if self.count:
            offset = self.table[0] - other.table[0]
            for power in range(1, len(self.table)):
                self.table[power] += other._sum_about(offset, power)
        else:
            self.table[...] = other.table
        self.count += other.count

    def _central_sum(self, power: int) -> Array:
        return self._sum_about(self.table[1] / self.count, power)

    def _sum_about(self, offset: Array, power: int) -> Array:
        """Σ(value − origin − offset)^power, by the binomial theorem and Horner's rule."""
        total: Array = self.count
        for lower in range(1, power + 1):
            total = math.comb(power, lower) * self.table[lower] - offset * total
        return total


def saved_moments(
    saved: SavedFields, key: str, size: int, xp: Any, powers: int = 4
) -> Moments | None:
    """The moments under a key of a checkpoint, if it has any there."""
    table = None if saved[key] is None else saved.array(key, shape=(2 + powers, size))
    return Moments.from_saved(table, xp) if table is not None and table[0, 0] else None
