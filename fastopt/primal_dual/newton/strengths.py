"""The least strength at which every penalised block is zero, where a path begins."""

import math

import numpy as np

from fastopt.primal_dual.losses import Quadratic
from fastopt.primal_dual.newton.certificate import Certificate
from fastopt.primal_dual.newton.columns import dot
from fastopt.primal_dual.newton.predictors import Predictors, on_host
from fastopt.primal_dual.newton.regression import Regression
from fastopt.primal_dual.newton.solver import Guess, NewtonRun
from fastopt.primal_dual.newton.working_set import WorkingSet
from fastopt.primal_dual.runs import RunOptions
from fastopt_kernels.arrays import Array

_TIGHT = RunOptions(tol=1e-9, maxiter=1_000, check_every=1_000, report_every_step=False)
_MARGIN = 1 + 1e-6
_MOST_ROUNDS = 50


def strongest(problem: Regression, start: Array) -> tuple[float, Guess]:
    """The penalty's dual norm of the gradient at the best fit whose blocks are all zero.

    That is the largest ⟨−g, x⟩/h(x). Where blocks share unknowns, Dinkelbach's iteration climbs to
    it: the prox of −g, at a strength that is too low, is an x with a larger ratio.

    Returns:
        The strength, and the solution there.
    """
    from scipy.sparse import eye_array

    A, D = problem.A, problem.D
    if not D.count:
        return 0.0, Guess(start, np.zeros(0))
    # No multiplier need be longer than the sum of all the pulls, so this strength is enough.
    pulls = problem.column_norms.sum() * math.sqrt(2 * problem.fun_at_zero)
    null = _solved(problem, 2 * pulls / problem.weights.min(), start)
    pull = D.adjoint(null.y)  # −g, and free of the rounding that no multiplier could balance.
    if D.is_disjoint:
        return float((D.norms(null.y) / problem.weights).max()), Guess(null.x, null.y)

    identity = Predictors(on_host(eye_array(A.size, format="csr"), False), np.arange(A.size))
    prox = Regression(identity, Quadratic(pull), D, problem.weights)
    x, y, lam = pull, null.y, 0.0
    for _ in range(_MOST_ROUNDS):
        penalty = dot(problem.weights, D.norms(D.apply(x)))
        if not penalty:
            break
        lam = _MARGIN * max(dot(pull, x) / penalty, lam)
        solution = _solved(prox, lam, np.zeros(A.size))
        x, y = solution.x, solution.y
    return lam, Guess(null.x, y, is_near=True)


def _solved(problem: Regression, lam: float, x: Array) -> Certificate:
    run = NewtonRun(WorkingSet.around(problem, x), lam, Guess(x, np.zeros(problem.D.rows)), _TIGHT)
    run.finish(lambda *_: False)
    return run.checked
