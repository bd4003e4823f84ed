"""The choice of how to solve a working set's Newton systems."""

import functools
import math

from fastopt.primal_dual.newton.differences import Differences
from fastopt.primal_dual.newton.hessian import Direction, Hessian, conjugate_gradients
from fastopt.primal_dual.newton.preconditioners import Factoring, best_factoring, diagonal
from fastopt.primal_dual.newton.predictors import Predictors
from fastopt_kernels.arrays import Array

_ROUGH, _FINE = 0.15, 1e-3  # The share of the residual that may remain, without and with a factor.
_CHEAP_FACTOR = 5  # This and the next three are in steps of conjugate gradients.
_MOST_BEFORE_A_FACTOR, _MOST_WITH_A_FACTOR, _MOST_WITHOUT_ONE = 2_000, 50, 2_000


class Systems:
    """Preconditions by the diagonal, until one system has cost as much as a factor would have.

    Well-conditioned problems so need only products with A, and the rest are not left to crawl.
    """

    def __init__(self, A: Predictors, D: Differences) -> None:
        self._A, self._D, self.uses_factors = A, D, False

    def solve(self, H: Hessian, target: Array, noise: Array) -> Direction:
        way = self._factoring
        if way is None:
            return conjugate_gradients(H, target, diagonal(H), _ROUGH, _MOST_WITHOUT_ONE, noise)
        if way.cost > _CHEAP_FACTOR and not self.uses_factors:
            most = min(math.ceil(way.cost / 2), _MOST_BEFORE_A_FACTOR)
            direction = conjugate_gradients(H, target, diagonal(H), _ROUGH, most, noise)
            if direction.solved:
                return direction
        self.uses_factors = True
        return conjugate_gradients(H, target, way.factor(H), _FINE, _MOST_WITH_A_FACTOR, noise)

    @functools.cached_property
    def _factoring(self) -> Factoring | None:
        return best_factoring(self._A, self._D)
