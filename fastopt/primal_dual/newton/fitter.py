"""The user's problem as a `Regression`, and its solutions in the user's terms."""

import math
from collections.abc import Callable

import numpy as np

from fastopt.primal_dual.intake import require_safe_scales, require_safe_strength
from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.newton.certificate import Certificate
from fastopt.primal_dual.newton.columns import Columns, dot
from fastopt.primal_dual.newton.differences import Differences
from fastopt.primal_dual.newton.predictors import Predictors
from fastopt.primal_dual.newton.regression import Regression
from fastopt.primal_dual.newton.solver import Guess, NewtonRun
from fastopt.primal_dual.newton.strengths import strongest
from fastopt.primal_dual.newton.working_set import WorkingSet
from fastopt.primal_dual.penalties import PenaltyStructure
from fastopt.primal_dual.runs import Assessment, Iterate, RunOptions, Start, Termination
from fastopt_kernels.arrays import Array

_LEAST_CONSTANT = 1e-60


class Fitter:
    """Solves one problem at any strengths, after one set-up.

    With an intercept, the columns are centred: Ax + c = (A − 1μᵀ)x + c′. An unpenalised constant
    column is an intercept too, and takes c into its coefficient. Blocks of weight 0 are left out,
    and a row's factor moves into its weight.

    Args:
        structure: The penalty at λ = 1.
        dtype: What x will be rounded to. The intercept and the zero blocks are those of that x.
    """

    def __init__(
        self,
        columns: Columns,
        loss: Loss,
        structure: PenaltyStructure,
        intercept: bool,
        dtype: np.dtype[np.floating],
    ) -> None:
        self._columns, self._latent, self._dtype = columns, structure.latent, dtype
        chosen = structure.matrix.indices if structure.latent else np.arange(columns.shape[1])
        self._constant = None if intercept else _free_constant(columns, chosen, structure)
        if intercept or self._constant is not None:
            columns.centre()
        A = Predictors(columns, chosen)
        self._level = 0.0
        if A.intercept and not loss.logistic:
            self._level = float(loss.b.mean())
            loss = type(loss)(loss.b - self._level)

        self._every_block, factors = _differences(structure, A.size)
        every, weights = self._every_block, structure.radii * factors[structure.starts[:-1]]
        penalised = weights > 0
        self._rows = rows = np.flatnonzero(every.on_rows(penalised))
        self._factors = factors[rows]
        D = every
        if rows.size < every.rows:
            D = Differences(every.first[rows], every.second[rows], every.sizes[penalised], A.size)
        self.problem = Regression(A, loss, D, weights[penalised])
        self._require_safe_scales()
        self._heaviest = float(weights.max(initial=0.0))
        self._null: Guess | None = None
        self._recent: list[NewtonRun] = []

    def solve(
        self, lam: float, plan: RunOptions, start: Start, report: Callable[[Iterate], bool]
    ) -> Termination:
        guess = self._first_guess(start)
        return self._finish(self._run(None, lam, guess, plan), report)

    def solve_next(
        self, lam: float, plan: RunOptions, report: Callable[[Iterate], bool]
    ) -> Termination:
        """Solve at the next strength of a path, from the last solutions."""
        if self._recent:
            run = self._run(self._recent[-1].active, lam, self._predicted(lam), plan)
        else:
            run = self._run(None, lam, self._null or self._first_guess(Start()), plan)
        self._recent = [*self._recent[-1:], run]
        return self._finish(run, report)

    def strongest(self) -> float:
        """The least strength at which every penalised block is zero."""
        lam, self._null = strongest(self.problem, self._first_guess(Start()).x)
        return lam

    def _predicted(self, lam: float) -> Guess:
        """Follow the line through the last two solutions, if they have the same zeros.

        Until the zeros change, that is exact for the quadratic loss with blocks of one row.
        """
        before, last = self._recent[0], self._recent[-1]
        D, x0, y0 = self.problem.D, before.checked.x, before.checked.y
        x1, y1 = last.checked.x, last.checked.y
        if 0 < last.lam - lam <= 2 * (before.lam - last.lam):
            ahead = (last.lam - lam) / (before.lam - last.lam)
            if ((D.apply(x0) == 0) == (D.apply(x1) == 0)).all():
                return Guess(x1 + ahead * (x1 - x0), y1 + ahead * (y1 - y0), is_near=True)
        return Guess(x1, y1, is_near=lam > last.lam / 2)

    def _run(
        self, active: WorkingSet | None, lam: float, guess: Guess, plan: RunOptions
    ) -> NewtonRun:
        require_safe_strength(lam * self._heaviest)
        return NewtonRun(active or WorkingSet.around(self.problem, guess.x), lam, guess, plan)

    def _first_guess(self, start: Start) -> Guess:
        A, loss = self.problem.A, self.problem.loss
        x, y = np.zeros(A.size), np.zeros(self._rows.size)
        if not self.problem.fun_at_zero:
            return Guess(x, y)
        if start.unknown is not None:
            x[: A.chosen.size] = start.unknown
        if start.dual is not None:
            y = start.dual[self._rows] * self._factors
        if A.intercept and loss.logistic:  # For the quadratic loss, c′ is 0 whatever x is.
            given = start.intercept
            if self._constant is not None and start.unknown is not None:
                given = 0.0
            if given is None:
                x[-1] = math.log(max((loss.b > 0).sum(), 0.5) / max((loss.b < 0).sum(), 0.5))
            else:
                x[-1] = given + dot(self._columns.moments.means, A.coefficients(x))
        return Guess(x, y)

    def _finish(self, run: NewtonRun, report: Callable[[Iterate], bool]) -> Termination:
        shown: Iterate | None = None

        def translated(step: int, x: Array, y: Array, certificate: Certificate | None) -> bool:
            nonlocal shown
            shown = self._iterate(run.lam, step, x, y, certificate)
            return report(shown)

        status, last, every = run.finish(translated), run.checked, self._every_block
        if shown is None or shown.assessment is None or shown.step != run.checked_at:
            shown = self._iterate(run.lam, run.checked_at, last.x, last.y, last)
        unknown = self._uncentred(last.x)[0].astype(self._dtype)
        is_zero = every.sum_by_block(abs(every.apply(unknown))) == 0
        return Termination(status, shown, is_zero)

    def _iterate(
        self, lam: float, step: int, unknown: Array, y: Array, certificate: Certificate | None
    ) -> Iterate:
        A, (unknown, intercept) = self.problem.A, self._uncentred(unknown)
        x, dual = A.coefficients(unknown), np.zeros(self._every_block.rows)
        if lam:
            dual[self._rows] = y / self._factors
        latent = unknown[: A.chosen.size] if self._latent else None
        assessment = None
        if certificate is not None:
            assessment = Assessment(certificate.fun, certificate.gap, certificate.error)
        return Iterate(step, x, dual, latent, assessment, intercept)

    def _uncentred(self, unknown: Array) -> tuple[Array, float]:
        """The unknowns and the intercept for the columns as they were given."""
        A, means, constant = self.problem.A, self._columns.moments.means, self._constant
        if not A.intercept:
            return unknown, 0.0
        if constant is not None:
            unknown = unknown.copy()
            unknown[constant] = 0.0
        rounded = A.coefficients(unknown).astype(self._dtype, copy=False)
        intercept = self._level + float(unknown[-1]) - dot(means, rounded)
        if constant is None:
            return unknown, intercept
        unknown[constant] = intercept / means[A.chosen[constant]]
        return unknown, 0.0

    def _require_safe_scales(self) -> None:
        """Squares that vanish are told from a matrix, or from targets, that are all zero."""
        A, loss = self.problem.A, self.problem.loss
        squares = float(A.norms2[: A.chosen.size].max())
        if (
            not squares
            and not A.adjoint(loss.slopes(loss.scores(np.zeros(A.n))))[: A.chosen.size].any()
        ):
            squares = 1.0
        fun = self.problem.fun_at_zero if loss.b.any() else 1.0
        require_safe_scales(math.sqrt(abs(squares)), fun, squares)


def _free_constant(columns: Columns, chosen: Array, structure: PenaltyStructure) -> int | None:
    """The first unpenalised unknown whose column is a constant, and not one too small to square."""
    means, spreads2 = columns.moments
    is_wanted = ((spreads2 == 0) & (abs(means) > _LEAST_CONSTANT))[chosen]
    if is_wanted.any():
        D, _ = _differences(structure, chosen.size)
        is_wanted &= D.sum_by_unknown(D.on_rows(structure.radii)) == 0
    return int(is_wanted.argmax()) if is_wanted.any() else None


def _differences(structure: PenaltyStructure, size: int) -> tuple[Differences, Array]:
    """The penalty's rows, and the factor by which each is multiplied."""
    matrix, sizes, m = structure.matrix, np.diff(structure.starts), structure.rows
    if matrix is None or structure.latent:
        return Differences(np.arange(m), np.full(m, size), sizes, size), np.ones(m)
    begins, lasts = matrix.indptr[:-1], matrix.indptr[1:] - 1
    second = np.where(lasts > begins, matrix.indices[lasts], size).astype(np.intp)
    first = matrix.indices[begins].astype(np.intp)
    return Differences(first, second, sizes, size), matrix.data[begins]
