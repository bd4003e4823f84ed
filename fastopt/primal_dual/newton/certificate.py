"""The proof that a point is optimal, and that its zeros are the optimum's."""

import math
from typing import NamedTuple

import numpy as np

from fastopt.primal_dual.newton.collinearity import exact_scores
from fastopt.primal_dual.newton.columns import dot
from fastopt.primal_dual.newton.regression import Regression
from fastopt.primal_dual.newton.working_set import WorkingSet
from fastopt_kernels.arrays import Array

_PRODUCT_ROUNDING = 4e-15  # Of the terms of Ax − b.
_LEAST_EXACT_FIT, _MOST_EXACT_FIT = 1e-26, 1e-20  # Of F(0).
_HEAVY = 1e6  # A term of Ax, beside √F(x), whose rounding could show in F(x).
_FEEBLE = 1e7  # A penalty's pull, beside rounding, that is too weak to rule out a hidden descent.
_HOPELESS = 0.1  # A relative gap beyond which no hidden descent is looked for.


class Certificate(NamedTuple):
    """A point of the whole problem, and how good it is.

    Attributes:
        y: The multipliers, in their balls.
        loads: For each block, the norm that its multiplier would need, over its radius.
        gap: A bound on F(x) − F*.
        error: The largest of the relative gap and the relative breaches of optimality, or 1 if
            nothing is proved.
    """

    x: Array
    y: Array
    loads: Array
    fun: float
    gap: float
    error: float


def certify(
    active: WorkingSet, lam: float, x: Array, y: Array, scores: Array | None = None
) -> Certificate:
    """Judge x, on the working set, with the dual pair ν = f′(scores) and y.

    By default the scores are those of x.

    Anchors take up what is left of Aᵀν + Dᵀy, and an unknown without one must balance to rounding.
    Shrinking the pair until y is in its balls then makes it feasible, so its gap bounds the true
    one, however the columns are scaled or correlated. A small gap does not settle which blocks
    are zero. For that, y must have needed no shrinking, lie on the sphere wherever Dx is not
    zero, and belong to scores that are those of x.

    `collinearity.py` keeps F(x) and the gap true where rounding is no longer negligible.
    """
    whole, loss, D = active.whole, active.whole.loss, active.whole.D
    own_scores = loss.scores(active.part.A.apply(x))
    scores = own_scores if scores is None else scores
    radii, slopes = whole.radii(lam), loss.slopes(scores)
    slope_norm, drift = math.sqrt(dot(slopes, slopes)), 0.0
    unit, rounding = bearable_drift(active, lam, x, slope_norm)
    if scores is not own_scores:
        drift = (_pull_of(whole, own_scores - scores) - rounding) / unit
    x, y = active.in_whole(x, y)
    gradient = (active.part if active.is_whole else whole).A.adjoint(slopes)

    imbalance, noise = gradient + D.adjoint(y), whole.noise(slope_norm, y)
    excess = imbalance - np.minimum(np.maximum(imbalance, -noise), noise)
    y = y - active.shares * excess[D.first]
    loads, u = D.norms(y) / radii, D.apply(x)
    heaviest, norms = float(loads.max(initial=1.0)), D.norms(u)

    penalty = lam * dot(whole.weights, norms)
    fun = loss.cost(own_scores) + penalty
    heavy = _heavy(whole, x, fun)
    if heavy.size:
        own_scores = exact_scores(whole.A, loss, x, heavy)
        fun = loss.cost(own_scores) + penalty
    gap = fun
    if not excess[whole.anchorage == 0].any():
        by_penalty = max(penalty - dot(y, u) / heaviest, 0.0)
        gap = min(fun, loss.fenchel_gap(own_scores, scores, 1 / heaviest) + by_penalty)
    if gap < _HOPELESS * fun:
        hidden = _hidden_descent(whole, lam, x, scores, imbalance - excess, noise)
        gap = min(fun, (math.sqrt(gap) + math.sqrt(hidden)) ** 2) if hidden else gap

    breach = max(heaviest - 1, 1 - float(loads[norms > 0].min(initial=1.0)), drift)
    least = exact_fit(whole, rounding)
    error = 0.0 if fun <= least else min(max((gap - least) / fun, breach), 1.0)
    if not math.isfinite(fun + breach):
        error = 1.0
    return Certificate(x, D.projected(y, radii), loads, fun, gap, error)


def _pull_of(problem: Regression, change: Array) -> float:
    """A bound on how hard this change in the scores pulls a column of length 1."""
    if problem.A.is_orthogonal:
        return float((abs(problem.A.adjoint(change)) / np.sqrt(problem.masses)).max())
    return math.sqrt(dot(change, change))


def _heavy(problem: Regression, x: Array, fun: float) -> Array:
    """The unknowns whose terms in Ax must be exact for F(x) to be right, unless it is rounding."""
    terms = (problem.column_norms * abs(x))[: problem.A.chosen.size]
    matters = _LEAST_EXACT_FIT * problem.fun_at_zero < fun < math.inf
    return np.flatnonzero(terms > (_HEAVY * math.sqrt(fun) if matters else math.inf))


def _hidden_descent(
    problem: Regression, lam: float, x: Array, scores: Array, ignored: Array, noise: Array
) -> float:
    """How far F could still fall through the imbalance that was taken for rounding.

    That is nothing, unless columns that the penalty hardly holds are nearly collinear.
    """
    pulls = lam * problem.reach
    is_loose = (pulls <= np.where(x == 0, 1.0, _FEEBLE) * noise) & (problem.A.norms2 > 0)
    unknowns = np.flatnonzero(is_loose)
    if unknowns.size < 2:
        return 0.0
    along = problem.weak_directions(unknowns) @ ignored[unknowns]
    curvatures = problem.loss.curvatures(scores)
    return dot(along, along) / 2 / (1.0 if curvatures is None else curvatures.mean() + 1e-300)


def bearable_drift(
    active: WorkingSet, lam: float, x: Array, slope_norm: float
) -> tuple[float, float]:
    """What a change in the scores is measured against, and how much of it may be rounding.

    The first is as large as the loss's slopes, or could pull a variable as hard as its penalty.
    """
    whole = active.whole
    unit = min(slope_norm, lam / whole.leverage) if lam and whole.leverage else slope_norm
    terms = dot(active.part.column_norms, abs(x)) + math.sqrt(2 * whole.fun_at_zero)
    return max(unit / whole.loss.curvature, 1e-300), _PRODUCT_ROUNDING * terms


def exact_fit(problem: Regression, rounding: float) -> float:
    """What this rounding of the scores leaves of an objective that should be zero."""
    at_zero = problem.fun_at_zero
    return min(max(rounding * rounding, _LEAST_EXACT_FIT * at_zero), _MOST_EXACT_FIT * at_zero)
