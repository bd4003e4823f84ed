"""Guesses at the Hessian's inverse: its diagonal, until a factor proves to be the cheaper way."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastopt.primal_dual.newton.columns import dot
from fastopt.primal_dual.newton.differences import Differences
from fastopt.primal_dual.newton.hessian import Hessian, Preconditioner
from fastopt.primal_dual.newton.predictors import Predictors
from fastopt.primal_dual.operators import sum_at
from fastopt_kernels.arrays import Array

_ALWAYS_DENSE, _LARGEST_DENSE = 256, 5_000  # unknowns
_NARROW_BAND = 16
_MOST_BAND_WORK = 2e12  # size·bandwidth². Beyond it, a sparse factor may fill in without bound.
_MOST_GRAM_FILL, _MOST_LARGE_GRAM_FILL = 50, 5  # Terms in a sparse AᵀA, for each element of A.
_MANY_GRAM_TERMS = 2e7
_LEAST_DAMPING = 1e-12
_LEAST_SPREAD = 1e-8  # Of a sum of squares. With less, adding the means back would cancel.
_ROUNDING = 4e-16


class Factoring(NamedTuple):
    """A way to factor Hessians, with its rough cost in steps of conjugate gradients."""

    factor: Callable[[Hessian], Preconditioner]
    cost: float


def _around_means(H: Hessian, invert: Callable[[Hessian], Preconditioner]) -> Preconditioner:
    """Apply a method that takes AᵀWA for diagonal to the columns' spreads, and add the means back.

    Columns that are far from centred are nearly parallel, but only through one term of rank one.
    """
    A = H.A
    if A.large_means is None:
        return invert(H)
    shares = np.where(A.norms2 > 0, A.spreads2 / A.norms2, 1.0)
    without = invert(replace(H, masses=H.masses * np.maximum(shares, _LEAST_SPREAD)))
    means = A.large_means * np.sqrt(A.n if H.weights is None else H.weights.sum())
    image = without(means)
    scaled = image / (1 + dot(means, image))
    return lambda residual: without(residual) - scaled * dot(image, residual)


def diagonal(H: Hessian) -> Preconditioner:
    return _around_means(H, _by_clusters if H.D.has_edges else _diagonal)


def _by_clusters(H: Hessian) -> Preconditioner:
    """The diagonal, plus that of H on vectors that are constant on each cluster of fused unknowns.

    A cluster moves freely as a whole, which the diagonal of its stiff edges hides.
    """
    D, by_unknown = H.D, _diagonal(H)
    is_stiff = H.stiffness > D.sum_by_row(H.masses)
    count, labels = D.clusters(is_stiff & ~D.is_anchor)
    own, leaving = labels[:-1], H.stiffness * (labels[D.first] != labels[D.second])
    totals = sum_at(own, (1 + H.damping) * H.masses + D.sum_by_unknown(leaving), count)
    inverse = np.where(np.bincount(own, minlength=count) > 1, 1 / totals, 0.0)
    return lambda residual: by_unknown(residual) + (inverse * sum_at(own, residual, count))[own]


def _diagonal(H: Hessian) -> Preconditioner:
    """The inverse of H's diagonal, corrected in each group by Sherman and Morrison's formula."""
    D, s = H.D, H.softening
    inverse = 1 / ((1 + H.damping) * H.masses + D.sum_by_unknown(H.stiffness))
    if s is None:
        return lambda residual: inverse * residual
    scaled = s * D.apply(inverse)
    gains = 1 / np.maximum(1 - D.sum_by_block(s * scaled), _ROUNDING)

    def precondition(residual: Array) -> Array:
        along = gains * D.sum_by_block(scaled * D.apply(residual))
        return inverse * residual + D.adjoint(scaled * D.on_rows(along))

    return precondition


def first_preconditioning(A: Predictors, D: Differences) -> Callable[[Hessian], Preconditioner]:
    """What to try before a factor of H. Along a chain, the penalty's own factor is as cheap."""
    if D.has_edges:
        factor = _SparseFactor(A, D, with_gram=False)
        if factor.is_banded:
            return factor
    return diagonal


def best_factoring(A: Predictors, D: Differences) -> Factoring | None:
    """None if no factor that fits in memory would be better than the diagonal."""
    if A.size <= _ALWAYS_DENSE and (A.sparse or A.n * A.size**2 < 1e8):
        return Factoring(_dense, 0)
    step = _step_cost(A, D)
    dense = 5 * A.size**2 + A.size**3 / 100 + (0 if A.sparse else A.n * A.size**2 / 100)
    ways = [Factoring(_dense, dense / step)] if A.size <= _LARGEST_DENSE else []
    has_gram = A.sparse and _has_sparse_gram(A)
    for with_gram in (True, False):
        if has_gram if with_gram else D.has_edges and not ways:
            sparse = _SparseFactor(A, D, with_gram)
            if A.size * sparse.bandwidth**2 <= _MOST_BAND_WORK:
                # SuperLU is priced high, since on an image an early long system is an outlier.
                work = 100 if sparse.is_banded else 2_200 + 18 * sparse.bandwidth
                # A mesh's separators are short. A well-mixed graph's fill in as one dense block.
                ways.append(Factoring(sparse, (A.size * work + sparse.bandwidth**3 / 10) / step))
    return min(ways, key=lambda way: way.cost, default=None)


def planning_cost(A: Predictors, D: Differences) -> float:
    """About what `best_factoring` itself costs, in steps of conjugate gradients.

    It copies sparse columns and forms their AᵀA, which most problems never need.
    """
    if not A.sparse or A.size <= _ALWAYS_DENSE:
        return 0.0
    terms = float(A.stored) ** 2 / A.n
    return float(50 * terms / _step_cost(A, D))


def _step_cost(A: Predictors, D: Differences) -> float:
    """Costs are in nanoseconds, of which only the ratios matter."""
    return float(5e4 + A.stored * (2 if A.sparse else 0.2) + 10 * (A.size + D.rows))


def _has_sparse_gram(A: Predictors) -> bool:
    matrix = A.sparse_columns
    terms = np.square(np.diff(matrix.indptr), dtype="float64").sum()
    fill = _MOST_GRAM_FILL if terms <= _MANY_GRAM_TERMS else _MOST_LARGE_GRAM_FILL
    return bool(terms <= fill * matrix.nnz)


def _added_diagonal(H: Hessian) -> Array:
    return H.D.sum_by_unknown(H.stiffness) + max(H.damping, _LEAST_DAMPING) * H.masses


def _dense(H: Hessian) -> Preconditioner:
    from scipy.linalg.lapack import dpotrs

    D, size = H.D, H.A.size
    matrix = H.A.gram(H.weights).copy()
    if D.has_edges:
        ends, joins = (D.first[D.edges], D.second[D.edges]), H.stiffness[D.edges]
        np.subtract.at(matrix, ends, joins)
        np.subtract.at(matrix, ends[::-1], joins)
    if H.softening is not None:
        rows = np.flatnonzero(H.softening)
        groups, owners = np.unique(D.owners[rows], return_inverse=True)
        flat = np.zeros((groups.size, size))
        flat[owners, D.first[rows]] = H.softening[rows]
        matrix -= flat.T @ flat
    own_diagonal = matrix.reshape(-1)[:: size + 1]
    own_diagonal += _added_diagonal(H)
    for lift in (1e-14, 1e-11, 1e-8, 1e-5):
        try:
            # NumPy's, since SciPy has a BLAS of its own whose threads would spin against NumPy's.
            upper = np.linalg.cholesky(matrix).T
            break
        except np.linalg.LinAlgError:
            own_diagonal *= 1 + lift
    else:
        return diagonal(H)
    return lambda residual: dpotrs(upper, residual)[0]


class _SparseFactor:
    """Factors H with a sparse AᵀWA, or else with its diagonal. The intercept stays diagonal.

    Each group's ssᵀ is kept sparse by one more unknown: S − UᵀU is the Schur complement of I in
    [[S, Uᵀ], [U, I]].
    """

    def __init__(self, A: Predictors, D: Differences, with_gram: bool) -> None:
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        self._A, self._D, self._with_gram = A, D, with_gram
        self._size = size = A.size + D.count * D.grouped
        softening = np.ones(D.rows) if D.grouped else None
        ones = Hessian(A, D, None, np.ones(A.size), 0.0, np.ones(D.rows), softening)
        values, (rows, columns) = self._entries(ones)
        pattern = coo_array((np.ones(values.size), (rows, columns)), shape=(size, size)).tocsr()
        self._order = reverse_cuthill_mckee(pattern, symmetric_mode=True)
        self._places = np.argsort(self._order)
        self.bandwidth = int(abs(self._places[rows] - self._places[columns]).max())
        self.is_banded = self.bandwidth <= _NARROW_BAND

    def __call__(self, H: Hessian) -> Preconditioner:
        return self._factor(H) if self._with_gram else _around_means(H, self._factor)

    def _factor(self, H: Hessian) -> Preconditioner:
        values, (rows, columns) = self._entries(H)
        try:
            solve = (self._banded if self.is_banded else self._general)(values, rows, columns)
        except (np.linalg.LinAlgError, RuntimeError):  # Rounding has made it singular.
            return _diagonal(H)
        extra = np.zeros(self._size - H.A.size)
        return lambda residual: solve(np.concatenate([residual, extra]))[: residual.size]

    def _banded(self, values: Array, rows: Array, columns: Array) -> Preconditioner:
        from scipy.linalg import cho_solve_banded, cholesky_banded

        rows, columns, width = self._places[rows], self._places[columns], self.bandwidth + 1
        lower = np.flatnonzero(rows >= columns)
        places = (columns * (width - 1) + rows)[lower]
        band = sum_at(places, values[lower], width * self._size).reshape(-1, width).T
        factor = cholesky_banded(band, lower=True, check_finite=False), True
        return lambda v: cho_solve_banded(factor, v[self._order], check_finite=False)[self._places]

    def _general(self, values: Array, rows: Array, columns: Array) -> Preconditioner:
        from scipy.sparse import csc_array
        from scipy.sparse.linalg import splu

        matrix = csc_array((values, (rows, columns)), shape=(self._size, self._size))
        matrix.eliminate_zeros()
        options = {"SymmetricMode": True}
        # A mesh's supernodes are small, and narrow panels factor it in 70% of the time.
        factor = splu(
            matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, relax=2, panel_size=2, options=options
        )
        solve: Preconditioner = factor.solve
        return solve

    @functools.cached_property
    def _plain_gram(self) -> Any:
        return self._A.sparse_gram(None).tocoo()

    def _entries(self, H: Hessian) -> tuple[Array, tuple[Array, Array]]:
        """The values, rows and columns of a symmetric matrix. Repeats add up."""
        A, D = self._A, self._D
        added = np.ones(self._size)
        added[: A.size] = (1 + _ROUNDING * 4) * _added_diagonal(H)
        covered = A.chosen.size * self._with_gram
        added[covered : A.size] += H.masses[covered:]
        pieces = [(added, np.arange(self._size), np.arange(self._size))]
        if self._with_gram:
            gram = self._plain_gram if H.weights is None else A.sparse_gram(H.weights).tocoo()
            pieces.append((gram.data, gram.row, gram.col))
        if H.softening is None:
            values, one, other = -H.stiffness[D.edges], D.first[D.edges], D.second[D.edges]
        else:
            values, one, other = H.softening, D.first, A.size + D.owners
        pieces += [(values, one, other), (values, other, one)]
        values, rows, columns = map(np.concatenate, zip(*pieces, strict=True))
        return values, (rows, columns)
