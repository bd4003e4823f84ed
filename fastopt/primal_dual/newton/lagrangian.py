"""Newton steps on the augmented Lagrangian of min f(Ax) + h(u) subject to u = Dx."""

import functools
import math
from collections import deque
from typing import NamedTuple

import numpy as np

from fastopt.primal_dual.newton.columns import dot
from fastopt.primal_dual.newton.hessian import Direction, Hessian
from fastopt.primal_dual.newton.regression import Regression
from fastopt.primal_dual.newton.systems import Systems
from fastopt_kernels.arrays import Array

_COLD_RIGIDITY, _WARM_RIGIDITY, _MOST_RIGIDITY = 1.0, 1e7, 1e12
_GROWTH, _EASY_GROWTH = 10.0, 30.0  # The second follows a minimisation that took one step.
_ROUGH_GROWTH, _EASY_ROUGH_GROWTH = 3.0, 5.0
_FIRST_LEEWAY = 2.0
_COLD_CAUTION, _LEAST_RAISED_CAUTION = 0.1, 0.03
_LEAST_DAMPING, _FIRST_DAMPING, _MOST_DAMPING = 1e-28, 1e-10, 1e-2
_REMEMBERED_VALUES = 5
_MOST_HALVINGS = 60
_PROGRESS = 1e-9
_ROUNDING = 1e-13  # Of the function's value.
_EPSILON = 2.0**-52
_COLLAPSE, _MOST_COLLAPSING = 0.4, 5


class _Point(NamedTuple):
    """The function's value at some x, with what went into it. Π(w) = shrinkage·w."""

    scores: Array
    u: Array
    w: Array
    norms: Array
    shrinkage: Array
    cost: float
    value: float


class Lagrangian:
    """With u eliminated, the function to minimise is convex, and has the gradient

        Aᵀf′(Ax) + DᵀΠ(w),   w = y + σDx,

    where Π projects each block onto its ball. A block is zero where w is inside. Once x is near
    enough to the minimiser, y becomes Π(w) and σ grows. Each block's σ is a common *rigidity*
    times the curvature that the loss gives it, so the columns' sizes do not matter.

    Outside a ball, Π's derivative is (r/‖w‖)(I − ŵŵᵀ). It is flat along w, and so can send a step
    far past the kink at zero. The second term is therefore scaled by how well the last step's
    prediction of the multiplier agrees with ŵ, as in primal-dual Newton methods for total
    variation. After a shortened step, some *caution* keeps that factor below 1.

    Ax and Dx are updated by each step's products, so their rounding shrinks with the steps.

    Args:
        is_near: The start nearly solves the problem, and most of its zeros will stay.

    Attributes:
        multiplier: Π(w).
        imbalance: The gradient.
        noise: The size below which each element of the gradient is rounding.
        infeasibility: The distance from Dx to u, in the units of Ax.
        is_lower: Whether the last step reached a clearly lower value than any before it.
    """

    # `start` sets these.
    _gradient: Array  # Of the loss alone.
    _cost_at_pass: float  # The loss where that was last found by a pass over A.
    _imbalance2: float
    _lowest: float

    def __init__(self, problem: Regression, systems: Systems, lam: float, is_near: bool) -> None:
        self._problem, self._systems, self._radii = problem, systems, problem.radii(lam)
        self._rigidity = _WARM_RIGIDITY if is_near else _COLD_RIGIDITY
        self._caution, self._damping = 0.0 if is_near else _COLD_CAUTION, _FIRST_DAMPING
        self._leeway = _FIRST_LEEWAY
        self._pinned: Array | None = None
        # Smoothing lowers a block's penalty by up to r²/2σ. However small its columns are, that
        # must stay below F(0), and so must the sum over groups, or x would first wander far off.
        sharers = 1 if problem.D.has_edges else 4 * problem.D.count
        holding = sharers * np.square(self._radii) / (problem.fun_at_zero or 1.0)
        self._masses = problem.block_masses + np.minimum(holding, problem.largest_mass)

    @property
    def scores(self) -> Array:
        return self._point.scores

    @property
    def cost(self) -> float:
        """The loss alone."""
        return self._point.cost

    @property
    def value(self) -> float:
        return self._point.value

    @property
    def _is_rough(self) -> bool:
        """Without factors, steps misjudge many of a graph's kinks, so σ and caution move slowly."""
        return self._problem.D.has_edges and not self._systems.uses_factors

    def start(self, x: Array, y: Array) -> None:
        A, D, loss = self._problem.A, self._problem.D, self._problem.loss
        scores = loss.scores(A.apply(x))
        self.x, self._pinned = x, None
        self._take_gradient(scores)
        self._y = self._prediction = D.projected(y, self._radii)
        self._begin(scores, D.apply(x))

    def step(self, enough: Array, careful: bool) -> None:
        """Take a Newton step, which need leave no smaller an imbalance than `enough`.

        A careful one goes to the least value on its line. It is slower, but cannot cycle.
        """
        pinned, self._pinned = None if careful else self._pinned, None
        if pinned is not None and self._systems.uses_factors and self._try_pinned(pinned):
            return
        D, H = self._problem.D, self._hessian()
        d = self._systems.solve(H, -self.imbalance, enough)
        change, slope = D.apply(d.step), dot(self.imbalance, d.step)
        length, point = (self._search_exactly if careful else self._search)(d, change, slope)
        self._prediction = D.projected(self.multiplier + H.bend(change), self._radii)
        self._pin_collapsing(change)
        self._adapt(H, d, length, point)
        self._advance(d, length, point, promise=-slope / 2)

    def is_settled(self, share: float) -> bool:
        """Whether what remains to gain is within this share of what an update would change."""
        return self._remaining <= share * self._leeway * self._rigidity * self.infeasibility**2

    def update_multiplier(self) -> None:
        was_easy = len(self._values) == 2
        if self._is_rough:
            growth = _EASY_ROUGH_GROWTH if was_easy else _ROUGH_GROWTH
        else:
            growth = _EASY_GROWTH if was_easy else _GROWTH
        self._y, self._rigidity = self.multiplier, min(self._rigidity * growth, _MOST_RIGIDITY)
        self._leeway /= 2
        inside = self._point.shrinkage == 1  # The larger σ may throw these out, for one step.
        self._pinned = inside if self._pinned is None else inside | self._pinned
        self._begin(self.scores, self._point.u)

    def snapped(self, slack: float) -> Array:
        """x, with exact zeros in the blocks of u that are zero or within `slack` of it."""
        excess = (self._point.norms - self._radii) / (self._rigidity * np.sqrt(self._masses))
        return self._problem.D.snapped(self.x, excess <= slack, self._problem.masses)

    def _try_pinned(self, pinned: Array) -> bool:
        """Step as if these blocks were inside their balls, if that does the function no harm.

        At a large σ, no line search would land them there.
        """
        D, here, ceiling = self._problem.D, self._point, max(self._values)
        rows = D.on_rows(pinned & (here.shrinkage < 1))
        if not rows.any():
            return False
        H, multiplier = self._hessian(), np.where(rows, here.w, self.multiplier)
        H.stiffness = np.where(rows, self._sigma, H.stiffness)
        H.softening = None if H.softening is None else H.softening * ~rows
        d = self._systems.solve(H, -self._gradient - D.adjoint(multiplier), self.noise / 10)
        change = D.apply(d.step)
        point = self._point_at(here.scores + d.image, here.u + change)
        if not point.value <= (1 + _ROUNDING / 10) * ceiling:
            return False
        self._prediction = D.projected(multiplier + H.bend(change), self._radii)
        if point.value < (1 - _ROUNDING) * ceiling:
            self._pin_collapsing(change)
        self._adapt(H, d, 1.0, point)
        self._advance(d, 1.0, point, promise=abs(here.value - point.value))
        return True

    def _pin_collapsing(self, change: Array) -> None:
        """If the full step takes only a few blocks most of the way to zero, or past it."""
        here = self._point
        along = self._problem.D.sum_by_block(here.w * self._sigma * change)
        collapsing = (here.shrinkage < 1) & (along < -_COLLAPSE * np.square(here.norms))
        if 0 < np.count_nonzero(collapsing) <= _MOST_COLLAPSING:
            self._pinned = collapsing

    def _advance(self, d: Direction, length: float, point: _Point, promise: float) -> None:
        """Take the step, which at full length promised to lower the function by so much."""
        self.x = self.x + length * d.step
        # Updating the gradient saves a pass over A, but keeps the rounding of larger ones.
        if self._problem.loss.logistic or point.cost < 1e-4 * self._cost_at_pass:
            self._take_gradient(point.scores)
        else:
            self._gradient = self._gradient + length * d.normal
        before = self._imbalance2
        self._move_to(point)
        self._remaining = promise * (self._imbalance2 / before if self._imbalance2 < before else 1)
        self.is_lower = point.value < (1 - _PROGRESS) * self._lowest
        self._lowest = min(self._lowest, point.value)

    def _adapt(self, H: Hessian, d: Direction, length: float, point: _Point) -> None:
        """Set the next step's caution and damping by how this one fared."""
        if length == 1:
            if not self._is_rough:
                self._caution *= min(0.1, 0.01 + 3 * self._caution)
            elif point.value > (1 + _PROGRESS) * self.value:
                self._caution = min(max(3 * self._caution, _LEAST_RAISED_CAUTION), 1.0)
            else:
                self._caution /= 2
            # Less damping than is needed would let rounding drive x along A's null space.
            if (H.damping * H.masses * abs(d.step) > self.noise / 4).any():
                self._damping = max(self._damping / 100, _LEAST_DAMPING)
            elif self._damping < _FIRST_DAMPING and self._strains_edges(H, d):
                self._damping *= 100
        else:
            shortfall = 1 / max(length, 1e-6)
            self._caution = min(max(self._caution * shortfall, _LEAST_RAISED_CAUTION), 1.0)
            if shortfall > 100:  # H is singular, or nearly.
                self._damping = min(self._damping * shortfall, _MOST_DAMPING)

    def _strains_edges(self, H: Hessian, d: Direction) -> bool:
        """Whether x drifts so far along A's null space that rounding unbalances its stiff edges."""
        if not H.D.has_edges or H.damping * dot(H.masses * d.step, d.step) <= dot(d.step, d.normal):
            return False
        return bool((_EPSILON * abs(d.step) * H.D.sum_by_unknown(H.stiffness) > self.noise).any())

    def _take_gradient(self, scores: Array) -> None:
        self._gradient = self._problem.A.adjoint(self._problem.loss.slopes(scores))
        self._cost_at_pass = 0.0 if self._problem.loss.logistic else dot(scores, scores) / 2

    def _begin(self, scores: Array, u: Array) -> None:
        """Take up the function for a new y or σ."""
        self._block_sigma = self._rigidity * self._masses
        self._sigma = self._problem.D.on_rows(self._block_sigma)
        self._values: deque[float] = deque(maxlen=_REMEMBERED_VALUES)
        self._move_to(self._point_at(scores, u))
        self._lowest = self.value

    def _point_at(self, scores: Array, u: Array) -> _Point:
        w = self._y + self._sigma * u
        norms = self._problem.D.norms(w)
        pulls = np.minimum(norms, self._radii)
        envelope = dot(pulls / self._block_sigma, norms - pulls / 2)
        shrinkage = self._radii / np.maximum(norms, self._radii)
        cost = self._problem.loss.cost(scores)
        return _Point(scores, u, w, norms, shrinkage, cost, cost + envelope)

    def _move_to(self, point: _Point) -> None:
        problem, self._point = self._problem, point
        self._values.append(point.value)
        self.multiplier = point.w * problem.D.on_rows(point.shrinkage)
        self.imbalance = self._gradient + problem.D.adjoint(self.multiplier)
        self._imbalance2 = dot(self.imbalance, self.imbalance / problem.masses)
        moved = self.multiplier - self._y
        self.infeasibility = math.sqrt(dot(moved, moved / self._sigma) / self._rigidity)
        self._slopes = problem.loss.slopes(point.scores)
        self.slope_norm = math.sqrt(dot(self._slopes, self._slopes))
        self.noise = problem.noise(self.slope_norm, self.multiplier)

    def _hessian(self) -> Hessian:
        problem, D, shrinkage = self._problem, self._problem.D, self._point.shrinkage
        weights = problem.loss.curvatures(self.scores)
        masses = problem.masses if weights is None else problem.masses * (weights.mean() + 1e-100)
        along = self.multiplier / D.on_rows(self._radii)
        agreement = D.sum_by_block(self._prediction * along) / self._radii * (shrinkage < 1)
        agreement = np.minimum(agreement, 1 - self._caution)
        stiffness, softening = self._block_sigma * shrinkage, None
        if D.grouped:
            softening = along * D.on_rows(np.sqrt(stiffness * np.maximum(agreement, 0.0)))
        else:
            stiffness *= 1 - agreement
        return Hessian(
            problem.A, D, weights, masses, self._damping, D.on_rows(stiffness), softening
        )

    def _search(self, d: Direction, change: Array, slope: float) -> tuple[float, _Point]:
        """The longest step of 1, ½, ¼, … that ends below one of the last few values.

        Insisting on a fall at every step would stop at the first of thousands of kinks. Near the
        minimiser, slopes keep the digits that values have lost: by convexity, the change over a
        length t is at most t·(φ′(t/2) + φ′(t))/2.
        """
        here = self._point
        ceiling = (1 - _ROUNDING) * max(self._values)
        by_slopes = -slope < 1e-8 * here.value
        slope_at = functools.partial(self._slope_at, d, change, slope)
        length = 1.0
        for _ in range(_MOST_HALVINGS):
            point = self._point_at(here.scores + length * d.image, here.u + length * change)
            if point.value < ceiling + 1e-4 * length * slope:
                return length, point
            if by_slopes or length < 1e-6:
                far = slope_at(length)
                if far <= -1e-3 * slope or far + slope_at(length / 2) <= 0:
                    return length, point
            length /= 2
        return 0.0, here

    def _search_exactly(self, d: Direction, change: Array, slope: float) -> tuple[float, _Point]:
        here, low, high = self._point, 0.0, 1.0
        if self._slope_at(d, change, slope, high) > 0:
            for _ in range(_MOST_HALVINGS):
                middle = (low + high) / 2
                is_past = self._slope_at(d, change, slope, middle) > 0
                low, high = (low, middle) if is_past else (middle, high)
        return high, self._point_at(here.scores + high * d.image, here.u + high * change)

    def _slope_at(self, d: Direction, change: Array, slope: float, length: float) -> float:
        """φ′ after a step of this length, given φ′(0)."""
        D, loss, here = self._problem.D, self._problem.loss, self._point
        by_loss = loss.slopes(here.scores + length * d.image) - self._slopes
        pull = D.projected(here.w + length * self._sigma * change, self._radii) - self.multiplier
        return slope + dot(by_loss, d.image) + dot(pull, change)
