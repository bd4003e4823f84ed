"""The choice of how to solve a working set's Newton systems."""

import functools
import math
from collections.abc import Callable

from fastopt.primal_dual.newton.differences import Differences
from fastopt.primal_dual.newton.hessian import (
    Direction,
    Hessian,
    Preconditioner,
    conjugate_gradients,
)
from fastopt.primal_dual.newton.preconditioners import (
    Factoring,
    best_factoring,
    first_preconditioning,
    planning_cost,
)
from fastopt.primal_dual.newton.predictors import Predictors
from fastopt_kernels.arrays import Array

_ROUGH, _FINE = 0.15, 1e-3  # The share of the residual that may remain, without and with a factor.
# The rest are in steps of conjugate gradients.
_CHEAP_FACTOR, _CHEAP_PLAN, _MOST_BEFORE_PLANNING = 5, 20, 100
_MOST_WITH_A_FACTOR, _MOST_WITHOUT_ONE = 50, 2_000


class Systems:
    """Preconditions cheaply, until unsolved systems have cost about as much as a factor would.

    Well-conditioned problems so need only products with A, and the rest are not left to crawl.
    """

    def __init__(self, A: Predictors, D: Differences) -> None:
        self._A, self._D, self.uses_factors = A, D, False
        self._before_planning = min(int(planning_cost(A, D)), _MOST_BEFORE_PLANNING)
        self._wasted = 0  # Steps spent on systems that were left unsolved.

    def solve(self, H: Hessian, target: Array, noise: Array) -> Direction:
        if self._before_planning > _CHEAP_PLAN:
            most = self._before_planning
            direction = conjugate_gradients(H, target, self._first(H), _ROUGH, most, noise)
            if direction.solved:
                return direction
            self._before_planning = 0
        way = self._factoring
        if way is None:
            return conjugate_gradients(H, target, self._first(H), _ROUGH, _MOST_WITHOUT_ONE, noise)
        if way.cost > _CHEAP_FACTOR and not self.uses_factors:
            most = min(math.ceil(way.cost / 2), _MOST_WITHOUT_ONE)
            direction = conjugate_gradients(H, target, self._first(H), _ROUGH, most, noise)
            self._wasted += 0 if direction.solved else most
            if self._wasted < way.cost / 2:
                return direction
        self.uses_factors = True
        return conjugate_gradients(H, target, way.factor(H), _FINE, _MOST_WITH_A_FACTOR, noise)

    @functools.cached_property
    def _first(self) -> Callable[[Hessian], Preconditioner]:
        return first_preconditioning(self._A, self._D)

    @functools.cached_property
    def _factoring(self) -> Factoring | None:
        return best_factoring(self._A, self._D)
