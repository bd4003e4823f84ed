"""Moments of a stream of vectors, in memory that does not grow with the stream."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import Array


class Moments:
    """Each component's first four moments.

    Powers are summed about the mean of the first rows seen, so a large mean cancels nothing.

    Attributes:
        table: The whole state. Row p ≤ 4 is Σ(value − origin)ᵖ, and the last row is the origin.
    """

    def __init__(self, table: Array) -> None:
        self.table = table

    @classmethod
    def empty(cls, size: int) -> Moments:
        return cls(np.zeros((6, size)))

    @property
    def count(self) -> int:
        return int(self.table[0, 0])

    @property
    def mean(self) -> Array:
        return self.table[5] + self.table[1] / self.count

    @property
    def variance(self) -> Array:
        """The unbiased variance, which is NaN for a single row."""
        if self.count < 2:
            return np.full_like(self.table[0], np.nan)
        return np.maximum(self._sum_about(self.table[1] / self.count, 2), 0) / (self.count - 1)

    @property
    def kurtosis(self) -> Array:
        """The fourth central moment over the square of the second: 3 for a normal distribution."""
        offset = self.table[1] / self.count
        return self.count * self._sum_about(offset, 4) / self._sum_about(offset, 2) ** 2

    def add(self, rows: Array) -> None:
        """Take in the rows of a (k, size) array."""
        if not self.count:
            # Averaging differences keeps a constant exact, so that its variance is exactly zero.
            self.table[5] = rows[0] + (rows - rows[0]).mean(axis=0)
        powers = np.empty((4, *rows.shape))
        first, second = powers[0], powers[1]
        np.subtract(rows, self.table[5], out=first)
        np.multiply(first, first, out=second)
        np.multiply(powers[:2], second, out=powers[2:])
        self.table[0] += len(rows)
        self.table[1:5] += powers.sum(axis=1)

    def merge(self, other: Moments) -> None:
        """Take in all that another has seen."""
        if not self.count:
            self.table[5] = other.table[5]
        offset = self.table[5] - other.table[5]
        for power in range(5):
            self.table[power] += other._sum_about(offset, power)

    def _sum_about(self, offset: Array, power: int) -> Array:
        """Σ(value − origin − offset)^power, by the binomial theorem."""
        terms = [
            math.comb(power, lower) * self.table[lower] * (-offset) ** (power - lower)
            for lower in range(power + 1)
        ]
        return np.sum(terms, axis=0)
