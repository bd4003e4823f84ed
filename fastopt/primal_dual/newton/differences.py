"""Every penalty in one form: each row of D is one unknown, or the difference of two."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fastopt.primal_dual.operators import sum_at
from fastopt_kernels.arrays import Array


class Differences:
    """Row i of Dx is x[first[i]] − x[second[i]], where the index `size` stands for a zero.

    A row that has such a zero is an *anchor*: its multiplier acts on one unknown alone. A block is
    either a single edge or made of anchors.

    Args:
        sizes: The number of rows in each block.
    """

    def __init__(self, first: Array, second: Array, sizes: Array, size: int) -> None:
        self.first, self.second, self.sizes, self.size = first, second, sizes, size
        self.rows, self.count = first.size, sizes.size
        self.grouped = self.rows > self.count
        self.owners = np.repeat(np.arange(self.count), sizes)
        self.starts = np.cumsum(sizes) - sizes
        self.is_anchor = (first == size) | (second == size)
        self.has_edges = bool((second < size).any())

    def apply(self, x: Array) -> Array:
        return self.matrix @ x if self.has_edges else x[self.first]

    def adjoint(self, y: Array) -> Array:
        return self._transpose @ y if self.has_edges else sum_at(self.first, y, self.size)

    def sum_by_unknown(self, values: Array) -> Array:
        """|D|ᵀ·values: for each unknown, the sum over the rows that touch it."""
        sums = sum_at(self.first, values, self.size + 1)
        if self.has_edges:
            sums += sum_at(self.second, values, self.size + 1)
        return sums[:-1]

    def sum_by_row(self, values: Array) -> Array:
        """|D|·values."""
        padded = np.append(values, 0.0)
        return padded[self.first] + padded[self.second]

    def sum_by_block(self, values: Array) -> Array:
        return np.add.reduceat(values, self.starts) if self.grouped else values

    def norms(self, u: Array) -> Array:
        return np.sqrt(np.add.reduceat(u * u, self.starts)) if self.grouped else abs(u)

    def on_rows(self, values: Array) -> Array:
        """Each block's value, repeated for its rows."""
        return values[self.owners] if self.grouped else values

    def projected(self, y: Array, radii: Array) -> Array:
        """y, with each block pulled into its ball."""
        if self.grouped:
            return y * (radii / np.maximum(self.norms(y), radii))[self.owners]
        return np.minimum(np.maximum(y, -radii), radii)

    def snapped(self, x: Array, is_zero: Array, masses: Array) -> Array:
        """The point nearest x, for these masses, at which the flagged blocks are exactly zero."""
        rows = self.on_rows(is_zero)
        if not self.has_edges:
            x = x.copy()
            x[self.first[rows]] = 0.0
            return x
        count, labels = self.clusters(rows)
        own = labels[:-1]
        # Averaging the differences from one member leaves equal values as they are.
        levels = np.zeros(count)
        levels[own] = x
        levels += sum_at(own, masses * (x - levels[own]), count) / sum_at(own, masses, count)
        levels[labels[-1]] = 0.0
        return levels[own]

    def clusters(self, rows: Array) -> tuple[int, Array]:
        """How many sets these rows join the unknowns into, and each one's set. The zero is last."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        ends, nodes = (self.first[rows], self.second[rows]), self.size + 1
        graph = coo_array((np.ones(ends[0].size), ends), shape=(nodes, nodes))
        count, labels = connected_components(graph, directed=False)
        return count, labels.astype(np.intp)

    def restricted(self, kept: Array) -> tuple[Differences, Array, Array]:
        """D on the unknowns with these indices, the rest being zero, and its rows and blocks."""
        places = np.full(self.size + 1, kept.size)
        places[kept] = np.arange(kept.size)
        first, second = places[self.first], places[self.second]
        rows = np.flatnonzero(np.minimum(first, second) < kept.size)
        blocks, sizes = np.unique(self.owners[rows], return_counts=True)
        return Differences(first[rows], second[rows], sizes, kept.size), rows, blocks

    @functools.cached_property
    def matrix(self) -> Any:
        """D as a CSR array."""
        from scipy.sparse import csr_array

        ends = np.column_stack([self.first, self.second]).ravel()
        parts = np.tile([1.0, -1.0], self.rows), ends, 2 * np.arange(self.rows + 1)
        return csr_array(parts, shape=(self.rows, self.size + 1))[:, :-1]

    @functools.cached_property
    def _transpose(self) -> Any:
        return self.matrix.T

    @functools.cached_property
    def edges(self) -> Array:
        """The rows that join two unknowns."""
        return np.flatnonzero(~self.is_anchor)

    @functools.cached_property
    def is_disjoint(self) -> bool:
        """Whether the blocks are groups that share no unknown."""
        return not self.has_edges and bool(np.bincount(self.first).max(initial=0) <= 1)
