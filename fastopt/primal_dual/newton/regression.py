"""The problem as Newton's method sees it, whole or on a working set."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import numpy as np

from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.newton.collinearity import weak_directions
from fastopt.primal_dual.newton.differences import Differences
from fastopt.primal_dual.newton.predictors import Predictors
from fastopt_kernels.arrays import Array

_SUM_ROUNDING = 1e-13  # Of a sum's terms. A smaller sum cannot be told from zero.
_SPREAD_SHARE = 1e-5
_LEAST_RADIUS = 1e-140  # Stands in for zero, and has a square.


@dataclass
class Regression:
    """min f(Ax) + λ Σ weights[G]·‖(Dx)_G‖, for any λ. The weights are positive."""

    A: Predictors
    loss: Loss
    D: Differences
    weights: Array
    _weak: dict[bytes, Array] = field(default_factory=dict)

    def radii(self, lam: float) -> Array:
        """The radius of each block's ball in the dual."""
        return np.maximum(lam * self.weights, _LEAST_RADIUS)

    def noise(self, slope_norm: float, y: Array) -> Array:
        """The size below which each element of Aᵀν + Dᵀy is rounding, given ‖ν‖."""
        by_loss = self._noise_norms * slope_norm
        if not self.D.has_edges:  # Then y is as large as what it balances, or an anchor takes it.
            return by_loss
        return by_loss + _SUM_ROUNDING * self.D.sum_by_unknown(abs(y))

    def weak_directions(self, unknowns: Array) -> Array:
        """Those among these unknowns' columns. The intercept, if there is one, must be the last."""
        key = unknowns.tobytes()
        if key not in self._weak:
            columns = self.A.chosen[unknowns[: unknowns.size - self.A.intercept]]
            self._weak = {key: weak_directions(Predictors(self.A.source, columns))}
        return self._weak[key]

    @functools.cached_property
    def masses(self) -> Array:
        """The columns' sums of squares, with a typical one for a column of zeros."""
        norms2 = self.A.norms2
        present = norms2 > 0
        if present.all():
            return norms2
        return np.where(present, norms2, np.median(norms2[present]) if present.any() else 1.0)

    @functools.cached_property
    def column_norms(self) -> Array:
        return np.sqrt(self.A.norms2)

    @functools.cached_property
    def anchorage(self) -> Array:
        """For each unknown, the sum of its anchors' weights."""
        return self.D.sum_by_unknown(self.D.on_rows(self.weights) * self.D.is_anchor)

    @functools.cached_property
    def reach(self) -> Array:
        """The hardest that the penalty can pull each unknown, at λ = 1."""
        return self.D.sum_by_unknown(self.D.on_rows(self.weights))

    @functools.cached_property
    def leverage(self) -> float:
        """The most that a unit change in Ax can pull an unknown, beside its penalty at λ = 1."""
        reach = self.reach
        return float((self.column_norms[reach > 0] / reach[reach > 0]).max(initial=0.0))

    @functools.cached_property
    def block_masses(self) -> Array:
        """The curvature that the loss gives each block of Dx, if columns were orthogonal."""
        D = self.D
        if D.grouped:  # The geometric mean slights neither a group's large columns nor its small.
            masses = np.exp(D.sum_by_block(np.log(D.apply(self.masses))) / D.sizes)
        else:
            masses = 1 / D.sum_by_row(1 / self.masses)
        return self.loss.curvature * masses

    @functools.cached_property
    def largest_mass(self) -> float:
        return float(self.masses.max(initial=0.0))

    @functools.cached_property
    def fun_at_zero(self) -> float:
        return self.loss.cost(self.loss.scores(np.zeros(self.A.n)))

    @functools.cached_property
    def _noise_norms(self) -> Array:
        # All that a column says may lie in a spread that is tiny beside its mean.
        spreads = np.sqrt(self.A.spreads2)
        ceilings = np.where(spreads > 0, _SPREAD_SHARE * spreads, np.inf)
        return np.minimum(_SUM_ROUNDING * np.sqrt(self.masses), ceilings)
