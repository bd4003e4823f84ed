"""Denoising on an image or a graph, where steps on the dual are far cheaper than Newton's.

If AᵀA is a diagonal M and the loss is quadratic, multipliers y give the point x(y) = c − M⁻¹Dᵀy,
where c is the fit with no penalty. The dual is then a quadratic on a box, with the gradient Dx(y).

An *unseen* unknown, such as a missing pixel, has no sample. It borrows a mass, which ties it to its
recent value as in the proximal point method.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from fastopt.primal_dual.newton.certificate import Certificate, certify
from fastopt.primal_dual.newton.columns import dot
from fastopt.primal_dual.newton.differences import Differences
from fastopt.primal_dual.newton.regression import Regression
from fastopt.primal_dual.newton.working_set import WorkingSet
from fastopt_kernels.arrays import Array

_ROUND = 100  # Iterations between certificates, each of which costs as much as 25.
_MOST_ROUNDS = 30  # By then, Newton's method would have been as quick.
_REVIEW_EVERY = 20  # Iterations between restarts of the momentum, and moves of the unseen.
_UNSEEN_MASS = 0.1  # Of a typical one.
_LEAST_PULL = 0.1  # Of the fit's spread. Even a weak edge can move an unseen unknown so far.
_SETTLED = 1e-6  # F's relative change in a round.
_STEP = 1.3  # On a quadratic, FISTA is stable up to 4/3.


def suits_dual_ascent(problem: Regression) -> bool:
    """Whether this is denoising on a graph that branches. A chain's banded factors are cheaper."""
    D = problem.D
    if not D.has_edges or problem.loss.logistic or not problem.A.is_orthogonal:
        return False
    return bool(D.sum_by_unknown(1.0 - D.is_anchor).max() > 2)


def dual_ascent(everything: WorkingSet, lam: float, start: Certificate) -> Iterator[Certificate]:
    """Judge x(y) after each round, with the edges fused whose multipliers are inside the box.

    That point is the optimum as soon as those are the right edges. The rounds end when Newton's
    method should take over.
    """
    problem = everything.whole
    A, D, radii = problem.A, problem.D, problem.radii(lam)
    unseen = np.flatnonzero(A.norms2 == 0)
    masses = problem.masses.copy()
    fit = A.adjoint(problem.loss.b) / masses
    misfit = problem.loss.scores(A.apply(fit))
    misfit -= A.apply(A.adjoint(misfit) / masses)  # Or b's rounding would leave an imbalance.
    seen = fit[A.norms2 > 0]
    fit[unseen] = start.x[unseen] if start.x.any() else seen.mean()
    masses[unseen] *= _UNSEEN_MASS
    if spread := seen.std():
        masses[unseen] = np.minimum(masses[unseen], radii.mean() / (_LEAST_PULL * spread))

    rounds, last = _rounds_of_fista(D, masses, fit, unseen, radii, start.y), start
    for y in itertools.islice(rounds, _MOST_ROUNDS):
        shift, is_inside = D.adjoint(y) / masses, abs(y) < radii
        x = D.snapped(fit - shift, is_inside, masses)
        before, last = last, certify(everything, lam, x, y, misfit - A.apply(shift))
        yield last
        # With every edge fused, a linear system remains. Unseen unknowns need an exact balance.
        if is_inside.all() or (unseen.size and has_settled(before, last)):
            return


def has_settled(before: Certificate, after: Certificate) -> bool:
    return abs(before.fun - after.fun) <= _SETTLED * after.fun


def _rounds_of_fista(
    D: Differences, masses: Array, fit: Array, unseen: Array, radii: Array, y: Array
) -> Iterator[Array]:
    """y after each round. The unseen part of `fit` is changed in place, to follow x(y).

    Each row's step is scaled by Gershgorin's bound on that row of DM⁻¹Dᵀ. The momentum restarts
    when it leads downhill.
    """
    from scipy.sparse import diags_array

    steps = _STEP / D.sum_by_row(D.sum_by_unknown(np.ones(D.rows)) / masses)
    to_ascent = (diags_array(steps) @ D.matrix).tocsr()
    to_shift = (diags_array(1 / masses) @ D.matrix.T).tocsr()
    ahead, age, floors = y, 0, -radii
    while True:
        for iteration in range(_ROUND):
            x = fit - to_shift @ ahead
            moved = to_ascent @ x
            moved += ahead
            np.maximum(np.minimum(moved, radii, out=moved), floors, out=moved)
            advance, y = moved - y, moved
            if iteration % _REVIEW_EVERY == 0:
                fit[unseen] = x[unseen]
                age = 0 if dot((y - ahead) / steps, advance) < 0 else age
            advance *= age / (age + 5)
            ahead, age = np.add(y, advance, out=advance), age + 1
        yield y
