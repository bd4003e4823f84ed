"""Denoising on an image or a graph, where steps on the dual are far cheaper than Newton's.

If AᵀA is a diagonal M and the loss is quadratic, multipliers y give the point x(y) = c − M⁻¹Dᵀy,
where c is the fit with no penalty. The dual is then a quadratic on a box, with the gradient Dx(y).
"""

from collections.abc import Iterator

import numpy as np

from fastopt.primal_dual.newton.certificate import Certificate, certify
from fastopt.primal_dual.newton.columns import dot
from fastopt.primal_dual.newton.regression import Regression
from fastopt.primal_dual.newton.working_set import WorkingSet
from fastopt_kernels.arrays import Array

_ROUND = 100  # Iterations between certificates, each of which costs as much as 25.
_MOST_ROUNDS = 30  # By then, Newton's method would have been as quick.
_RESTART_EVERY = 10
_STEP = 1.3  # On a quadratic, FISTA is stable up to 4/3.


def suits_dual_ascent(problem: Regression) -> bool:
    """Whether this is denoising on a graph that branches. A chain's banded factors are cheaper."""
    D = problem.D
    if not D.has_edges or problem.loss.logistic or not problem.A.is_orthogonal:
        return False
    return bool(D.sum_by_unknown(1.0 - D.is_anchor).max() > 2)


def dual_ascent(everything: WorkingSet, lam: float, y: Array) -> Iterator[Certificate]:
    """Judge x(y) after each round, with the edges fused whose multipliers are inside the box.

    That point is the optimum as soon as those are the right edges. The rounds end when Newton's
    method should take over.
    """
    problem = everything.whole
    A, D, masses, radii = problem.A, problem.D, problem.masses, problem.radii(lam)
    fit = A.adjoint(problem.loss.b) / masses
    misfit = problem.loss.scores(A.apply(fit))
    misfit -= A.apply(A.adjoint(misfit) / masses)  # Or b's rounding would leave an imbalance.
    rounds = _rounds_of_fista(problem, fit, radii, y)
    for _ in range(_MOST_ROUNDS):
        y = next(rounds)
        shift, is_inside = D.adjoint(y) / masses, abs(y) < radii
        x = D.snapped(fit - shift, is_inside, masses)
        yield certify(everything, lam, x, y, misfit - A.apply(shift))
        if is_inside.all():  # What remains is a linear system.
            return


def _rounds_of_fista(problem: Regression, fit: Array, radii: Array, y: Array) -> Iterator[Array]:
    """y after each round. The momentum restarts when it leads downhill.

    Each row's step is scaled by Gershgorin's bound on that row of DM⁻¹Dᵀ.
    """
    from scipy.sparse import diags_array

    D, masses, floors = problem.D, problem.masses, -radii
    steps = _STEP / D.sum_by_row(D.sum_by_unknown(np.ones(D.rows)) / masses)
    to_ascent = (diags_array(steps) @ D.matrix).tocsr()
    to_shift = (diags_array(1 / masses) @ D.matrix.T).tocsr()
    ahead, age = y, 0
    while True:
        for iteration in range(_ROUND):
            moved = to_ascent @ (fit - to_shift @ ahead)
            moved += ahead
            np.maximum(np.minimum(moved, radii, out=moved), floors, out=moved)
            advance, y = moved - y, moved
            if iteration % _RESTART_EVERY == 0 and dot((y - ahead) / steps, advance) < 0:
                age = 0
            advance *= age / (age + 5)
            ahead, age = np.add(y, advance, out=advance), age + 1
        yield y
