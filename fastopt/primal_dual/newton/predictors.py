"""The matrix that the unknowns multiply: some of A's columns, and then perhaps a column of ones."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from fastopt._intake import Call
from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.newton.columns import EVERY_ROW, Columns, LocalColumns, bands
from fastopt.primal_dual.operators import DenseMatrix, SparseMatrix, sum_at
from fastopt_kernels.arrays import Array

_SMALL = 100_000  # So few elements are always copied, which spares each product its overhead.
_LARGEST_COPY = 1 << 25
_LARGEST_SHARE = 0.15  # Of A, that a working set's columns are copied for.
_GRAM_ROWS = 256  # BLAS is slow on fewer.


class Predictors:
    """Chosen columns, which stay where they are. Centred ones are followed by the intercept's.

    Args:
        chosen: Each unknown's column. The latent group lasso names some more than once.

    Attributes:
        norms2: Each column's sum of squares.
        large_means: The columns' means, if some outweigh the spreads and no intercept takes them.
        stored: How many elements a product reads.
    """

    def __init__(self, source: Columns, chosen: Array) -> None:
        self.source, self.chosen, self.intercept = source, chosen, source.centred
        self.n, p = source.shape
        self.size, self.stored = chosen.size + self.intercept, source.stored
        self.sparse = source.sparse
        self._is_whole = chosen.size == p and bool((chosen == np.arange(p)).all())
        self.large_means: Array | None = None
        means, self.spreads2 = (moment[chosen] for moment in source.moments)
        if self.intercept:
            self.norms2 = np.append(self.spreads2, self.n)
            self.spreads2 = np.append(self.spreads2, 0.0)
        else:
            self.norms2 = self.spreads2 + self.n * means * means
            if (self.norms2 > 2 * self.spreads2).any():
                self.large_means = means

    def apply(self, x: Array) -> Array:
        coefficients = self.coefficients(x)
        z = self.source.apply(coefficients) if coefficients.any() else np.zeros(self.n)
        return z + x[-1] if self.intercept else z

    def adjoint(self, v: Array) -> Array:
        return self._gathered(self.source.adjoint(v), v)

    def normal(self, x: Array, weights: Array | None) -> tuple[Array, Array]:
        """Ax and AᵀWAx. Without weights, that is one pass over A."""
        if weights is not None:
            z = self.apply(x)
            return z, self.adjoint(weights * z)
        z, sums = self.source.normal(self.coefficients(x), x[-1] if self.intercept else 0.0)
        return z, self._gathered(sums, z)

    def coefficients(self, x: Array) -> Array:
        """The number that each of A's columns is multiplied by."""
        own = x[: self.chosen.size]
        return own if self._is_whole else sum_at(self.chosen, own, self.source.shape[1])

    def gram(self, weights: Array | None) -> Array:
        """AᵀWA, dense. It must not be changed."""
        return self._plain_gram if weights is None else self._gram(weights)

    def sparse_gram(self, weights: Array | None) -> Any:
        """AᵀWA for sparse columns, before any centring and without the intercept's."""
        matrix = self.sparse_columns
        return matrix.T @ (matrix if weights is None else matrix.multiply(weights[:, None]))

    @functools.cached_property
    def sparse_columns(self) -> Any:
        return self.source.take(EVERY_ROW, self.chosen)

    @functools.cached_property
    def given_norms(self) -> Array:
        """The columns' lengths before any centring, which set the size of their rounding."""
        means, spreads2 = (moment[self.chosen] for moment in self.source.moments)
        return np.sqrt(np.append(spreads2 + self.n * means * means, [self.n] * self.intercept))

    @functools.cached_property
    def is_orthogonal(self) -> bool:
        """Whether A is sparse and no two columns share a row, as in some rows of the identity."""
        if not self.sparse or self.intercept or self.stored > self.n:
            return False
        return bool(self.norms2.any() and np.diff(self.sparse_columns.indptr).max() <= 1)

    def dense_rows(self, rows: slice) -> Array:
        band = self.source.take(rows, self.chosen)
        if self.sparse:
            band = band.toarray() - (self._sparse_means if self.intercept else 0.0)
        return np.column_stack([band, np.ones(len(band))]) if self.intercept else band

    def subset(self, kept: Array) -> Predictors:
        """For the unknowns with these indices, in order. Few columns are copied to the host."""
        chosen, source = self.chosen[kept[: kept.size - self.intercept]], self.source
        if self.n * kept.size <= _SMALL:
            return SmallPredictors(source, chosen)
        share = chosen.size / source.shape[1]
        if not 0 < share <= _LARGEST_SHARE or share * source.stored > _LARGEST_COPY:
            return self if kept.size == self.size else Predictors(source, chosen)
        copy = on_host(source.take(EVERY_ROW, chosen), self.intercept)
        return Predictors(copy, np.arange(chosen.size))

    @functools.cached_property
    def _plain_gram(self) -> Array:
        return self._gram(None)

    def _gram(self, weights: Array | None) -> Array:
        if self.sparse:
            gram = self.sparse_gram(weights).toarray()
            if not self.intercept:
                return gram
            weights = np.ones(self.n) if weights is None else weights
            means, total = self._sparse_means, weights.sum()
            sums = weights @ self.sparse_columns - total * means
            gram -= np.outer(means, sums) + np.outer(sums + total * means, means)
            return np.block([[gram, sums[:, None]], [sums, total]])
        gram = np.zeros((self.size, self.size))
        for rows in bands(self.n, self.size, _GRAM_ROWS):
            band = self.dense_rows(rows)
            if weights is not None:
                band = band * np.sqrt(weights[rows, None])
            gram += band.T @ band
        return gram

    @functools.cached_property
    def _sparse_means(self) -> Array:
        return self.sparse_columns.sum(axis=0) / self.n

    def _gathered(self, sums: Array, v: Array) -> Array:
        own = sums if self._is_whole else sums[self.chosen]
        return np.append(own, v.sum()) if self.intercept else own


class SmallPredictors(Predictors):
    """The same, held as one dense array."""

    def __init__(self, source: Columns, chosen: Array) -> None:
        super().__init__(source, chosen)
        part = source.take(EVERY_ROW, chosen)
        if source.sparse:
            part = part.toarray()
            part -= self.intercept * part.mean(axis=0)
        self._array = np.ones((self.n, self.size), order="F")
        self._array[:, : chosen.size] = part
        self.sparse, self.stored = False, self._array.size

    def apply(self, x: Array) -> Array:
        return self._array.dot(x)

    def adjoint(self, v: Array) -> Array:
        return v.dot(self._array)

    def normal(self, x: Array, weights: Array | None) -> tuple[Array, Array]:
        z = self._array.dot(x)
        return z, (z if weights is None else weights * z).dot(self._array)

    def dense_rows(self, rows: slice) -> Array:
        return self._array[rows]


def on_host(matrix: Any, centred: bool) -> Columns:
    """The columns of a NumPy array, or of a SciPy CSR array."""
    with Call() as call:
        context, (rows, columns) = Context.of(call), map(Subset.whole, matrix.shape)
    if isinstance(matrix, np.ndarray):
        local = LocalColumns(DenseMatrix(context, np.ascontiguousarray(matrix), rows, columns))
    else:
        local = LocalColumns(SparseMatrix(context, matrix, rows, columns))
    if centred:
        local.centre()
    return local
