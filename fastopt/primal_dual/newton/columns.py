"""The user's A, wherever it lies, with products that take and give vectors on the host."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from fastopt.primal_dual.losses import Quadratic
from fastopt.primal_dual.operators import DenseMatrix, SparseMatrix
from fastopt_kernels.arrays import Array, to_host

_BAND = 1 << 17  # The most elements of A that are copied at a time.
_FAR = 30  # A mean beyond so many spreads is subtracted before a product, not after it.
EVERY_ROW = slice(None)


class ColumnMoments(NamedTuple):
    """Each column's mean, and its sum of squares about that mean."""

    means: Array
    spreads2: Array


class Columns(Protocol):
    """A, or A less its columns' means once it is `centred`.

    Attributes:
        stored: How many elements a product reads.
    """

    shape: tuple[int, int]
    stored: int
    sparse: bool
    centred: bool
    moments: ColumnMoments

    def centre(self) -> None:
        """Subtract the means from now on."""

    def apply(self, x: Array) -> Array:
        """Ax."""

    def adjoint(self, v: Array) -> Array:
        """Aᵀv."""

    def normal(self, x: Array, shift: float) -> tuple[Array, Array]:
        """z = Ax + shift, and Aᵀz."""

    def take(self, rows: slice, columns: Array, as_given: bool = False) -> Any:
        """A float64 copy of a submatrix, on the host. A sparse one is still to be centred.

        If `as_given`, no mean has been subtracted from either kind.
        """


class LocalColumns(Columns):
    """Columns in this process. Centring copies no dense matrix, and fills no sparse one.

    (A − 1μᵀ)x = Ax − (μ·x)1 cancels if a mean is far beyond its column's spread, as a timestamp's
    is. Such columns are set apart from that product. Those that are not constant are *far*, and
    are centred a band of rows at a time.
    """

    def __init__(self, matrix: DenseMatrix | SparseMatrix) -> None:
        self._matrix = self._given = matrix
        self._xp, self.centred = matrix.context.xp, False
        self.shape = n, p = len(matrix.rows.indices), len(matrix.columns.indices)
        self.sparse = isinstance(matrix, SparseMatrix)
        self.stored = matrix.matrix.nnz if isinstance(matrix, SparseMatrix) else n * p
        # BLAS's products would leave its threads spinning, on the cores that our sweep needs.
        self._sweeps = (
            self._xp is np and isinstance(matrix, DenseMatrix) and matrix.array.flags.c_contiguous
        )

        sums, squares = matrix.column_sums()
        means = sums / n
        spreads2 = squares - sums * means
        self._offset = offset = np.flatnonzero(sums * means > _FAR**2 * spreads2)
        if offset.size:
            means[offset], spreads2[offset] = self._moments_about_first_row(offset)
        self.moments = ColumnMoments(means, spreads2)
        self._shifts, self._apart, self._far = np.zeros(p), offset[:0], offset[:0]

    def centre(self) -> None:
        (means, spreads2), given, offset = self.moments, self._given, self._offset
        self.centred, self._shifts = True, means.copy()
        self._shifts[offset] = 0
        if isinstance(given, DenseMatrix):
            self._apart, self._far = offset, offset[spreads2[offset] > 0]
        elif offset.size:
            self._matrix = replace(given, matrix=_less_in_full(given.matrix, offset, means[offset]))

    def apply(self, x: Array) -> Array:
        near = self._near(x)
        there = self._xp.asarray(near)
        if self._sweeps:
            z = self._matrix.evaluate(there, Quadratic(np.zeros(self.shape[0]))).product
        else:
            z = to_host(self._matrix.apply(there))
        z = z - self._mean_of(near)
        for rows, band in self._far_bands():
            z[rows] += to_host(band @ self._xp.asarray(x[self._far]))
        return z

    def adjoint(self, v: Array) -> Array:
        there = self._xp.asarray(v)
        if self._sweeps:
            sums = self._matrix.evaluate(np.zeros(self.shape[1]), Quadratic(-v)).gradient
        else:
            sums = to_host(self._matrix.adjoint(there))
        result = self._near(sums - self._shifts * v.sum())
        if self._far.size:
            result[self._far] = to_host(sum(there[rows] @ band for rows, band in self._far_bands()))
        return result

    def normal(self, x: Array, shift: float) -> tuple[Array, Array]:
        if self._far.size:
            z = self.apply(x) + shift
            return z, self.adjoint(z)
        xp, x, level = self._xp, self._near(x), self._mean_of(x) - shift
        one_pass = self._matrix.evaluate(xp.asarray(x), Quadratic(xp.full(self.shape[0], level)))
        z, gradient = to_host(one_pass.product) - level, to_host(one_pass.gradient)
        return z, self._near(gradient - self._shifts * z.sum()) if self.centred else gradient

    def take(self, rows: slice, columns: Array, as_given: bool = False) -> Any:
        held = self._given if as_given else self._matrix
        if isinstance(held, SparseMatrix):
            whole = held.matrix
            return (whole if rows == EVERY_ROW else whole[rows])[:, columns].astype("float64")
        part = to_host(self._band(rows, columns))
        if self.centred and not as_given:
            part -= self.moments.means[columns]
        return part

    def _near(self, values: Array) -> Array:
        """The same, with zeros for the columns that are set apart."""
        if self._apart.size:
            values = values.copy()
            values[self._apart] = 0
        return values

    def _mean_of(self, x: Array) -> float:
        return dot(self._shifts, x) if self.centred else 0.0

    def _band(self, rows: slice, columns: Array) -> Array:
        if isinstance(self._matrix, SparseMatrix):
            return self._xp.asarray(self.take(rows, columns).toarray())
        return self._xp.asarray(self._matrix.array[rows][:, self._xp.asarray(columns)], "float64")

    def _far_bands(self) -> Iterator[tuple[slice, Array]]:
        if self._far.size:
            means = self._xp.asarray(self.moments.means[self._far])
            for rows in bands(self.shape[0], self._far.size):
                yield rows, self._band(rows, self._far) - means

    def _moments_about_first_row(self, columns: Array) -> ColumnMoments:
        """These lose no digits to the mean, and a constant column's spread is exactly 0."""
        n, first = self.shape[0], self._band(slice(1), columns)[0]
        sums = squares = self._xp.zeros(columns.size)
        for rows in bands(n, columns.size):
            band = self._band(rows, columns) - first
            sums, squares = sums + band.sum(axis=0), squares + (band * band).sum(axis=0)
        return ColumnMoments(to_host(first + sums / n), to_host(squares - sums * sums / n))


def bands(n: int, width: int, fewest_rows: int = 1) -> list[slice]:
    """Ranges of rows, each of which is small enough to copy."""
    rows = max(fewest_rows, _BAND // max(width, 1))
    return [slice(start, start + rows) for start in range(0, n, rows)]


def dot(first: Array, second: Array) -> float:
    """BLAS would share a long sum among threads, on whose number its bits then depend."""
    return float(first.dot(second) if first.size < 8192 else np.einsum("i,i", first, second))


def _less_in_full(matrix: Any, columns: Array, means: Array) -> Any:
    """A CSR array with the means taken from some columns, which have hardly any zeros to fill."""
    n = matrix.shape[0]
    parts = np.tile(means, n), np.tile(columns, n), columns.size * np.arange(n + 1)
    return matrix - type(matrix)(parts, shape=matrix.shape)
