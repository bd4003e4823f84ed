"""Moments of a stream of vectors, in memory that does not grow with the stream."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from fastopt_kernels.arrays import Array


@dataclass(eq=False)
class Moments:
    """Each component's first four moments.

    Attributes:
        power_sums: Row p is Σ(value − origin)ᵖ, for p from 0 to 4.
        origin: The mean of the first rows seen, so that a large mean cancels nothing.
    """

    power_sums: Array
    origin: Array

    @classmethod
    def empty(cls, size: int) -> Moments:
        return cls(np.zeros((5, size)), np.zeros(size))

    @classmethod
    def from_table(cls, table: Array) -> Moments:
        return cls(table[:5], table[5])

    def table(self) -> Array:
        """The saved form: the five power sums, then the origin."""
        return np.vstack([self.power_sums, self.origin])

    @property
    def count(self) -> int:
        return int(self.power_sums[0, 0])

    @property
    def mean(self) -> Array:
        return self.origin + self.power_sums[1] / self.count

    @property
    def variance(self) -> Array:
        """The unbiased variance, which is NaN for a single row."""
        if self.count < 2:
            return np.full_like(self.origin, np.nan)
        return np.maximum(self._central_sum(2), 0) / (self.count - 1)

    @property
    def skewness(self) -> Array:
        return math.sqrt(self.count) * self._central_sum(3) / self._central_sum(2) ** 1.5

    @property
    def kurtosis(self) -> Array:
        """The fourth central moment over the square of the second: 3 for a normal distribution."""
        return self.count * self._central_sum(4) / self._central_sum(2) ** 2

    def add(self, rows: Array) -> None:
        """Take in the rows of a (k, size) array."""
        if not self.count:
            # Averaging differences keeps a constant exact, so that its variance is exactly zero.
            self.origin = rows[0] + (rows - rows[0]).mean(axis=0)
        powers = np.empty((4, *rows.shape))
        first, second = powers[0], powers[1]
        np.subtract(rows, self.origin, out=first)
        np.multiply(first, first, out=second)
        np.multiply(powers[:2], second, out=powers[2:])
        self.power_sums[0] += len(rows)
        self.power_sums[1:] += np.einsum("pij->pj", powers)  # Faster than `sum` for short rows.

    def merge(self, other: Moments) -> None:
        """Take in all that another has seen."""
        if not self.count:
            self.origin = other.origin
        offset = self.origin - other.origin
        for power in range(5):
            self.power_sums[power] += other._sum_about(offset, power)

    def _central_sum(self, power: int) -> Array:
        return self._sum_about(self.power_sums[1] / self.count, power)

    def _sum_about(self, offset: Array, power: int) -> Array:
        """Σ(value − origin − offset)^power, by the binomial theorem and Horner's rule."""
        total = self.power_sums[0]
        for lower in range(1, power + 1):
            total = math.comb(power, lower) * self.power_sums[lower] - offset * total
        return total
