"""What the iterations work on: min F(x) = f(Ax) + h(Dx), or one worker's part of it.

A partitioned solve runs the same code on every worker, in step. Whatever needs the other parts
(a product, or an inner product) happens inside an operator or `Context.dots`, and every number that
steers the code is the same on all of them.
"""

import math
import sys

import numpy as np

from fastopt.primal_dual.intake import require_safe_scales, require_safe_strength
from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.methods.spectral import (
    column_norms_and_offsets,
    spectral_norm,
    squared_column_norms,
)
from fastopt.primal_dual.operators import Design, Evaluation, Identity, Latent, Operator
from fastopt.primal_dual.penalties import PenaltyStructure
from fastopt.primal_dual.runs import Assessment
from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.groups import Segments

_FREE_SHARE = 1e-4  # Of the hardest that the loss could pull a variable. See `_force_scale`.
_HARMLESS_OFFSET = 100  # A column's mean over its spread.


class SaddleProblem:
    """The operators, the loss and the dual's balls, with the scales that the data imply.

    Iterates are never changed in place, so results are remembered by their argument's identity:
    the driver's check and a method's next step share one gradient.

    Args:
        design: The user's A.
        loss: The loss, with its targets on the host.
        coupling: The operator for `structure.matrix`, or None for the identity.

    Attributes:
        L: The Lipschitz constant of g(x) = Aᵀf′(Ax).
        d: ‖D‖.
        length: R = ‖g(0)‖/L, a natural length for x.
        dual_radius: The largest ‖y‖.
        weight: A first guess at ‖y*‖/‖x*‖, which balances the two step sizes.
        trivial: Whether g(0) = 0, so that x = 0 is a solution, and there are no scales.
    """

    def __init__(
        self, design: Design, loss: Loss, coupling: Operator | None, structure: PenaltyStructure
    ) -> None:
        self.context = context = design.context
        self.loss = type(loss)(context.xp.asarray(loss.b))
        self.selector = coupling if structure.latent else None
        self.A = design if self.selector is None else Latent(design, self.selector)
        self.D = (
            Identity(context, self.A.columns) if coupling is None or structure.latent else coupling
        )
        self.groups = Segments(structure.starts, context.xp)
        self.radii = context.xp.asarray(structure.radii)
        self.origin = context.xp.zeros(len(self.A.columns.indices))
        self._evaluated_at: Array | None = None
        self._assessed_at: tuple[Array, Array] = None, None
        self._measure(structure)

    def gradient(self, x: Array) -> Array:
        """g(x) = Aᵀf′(Ax)."""
        return self._evaluate(x).gradient

    def ascend(self, y: Array, direction: Array, sigma: float) -> Array:
        """Π(y + σ·direction), where the projection Π is the prox of σh* for every σ."""
        return self.context.groups.dual_step(y, direction, sigma, self.groups, self.radii)

    def penalty_terms(self, u: Array) -> tuple[Array, Array]:
        """Two vectors whose inner product is h(u), for `Context.dots`."""
        return self.radii, self.context.groups.group_norms(u, self.groups)

    def assess(self, x: Array, y: Array) -> Assessment:
        """Judge x, with the help of a y that lies in the dual's balls.

        With r = g(x) + Dᵀy, the bound is [h(Dx) − ⟨y, Dx⟩] + ‖r‖·max(‖x‖, R). By convexity, it
        holds once ‖x − x*‖ ≤ max(‖x‖, R). The gap is taken to be that, or F(x)·Σ (rⱼ/sⱼ)² if that
        is larger, with s from `_force_scale`. Since F* ≥ 0, it is at most F(x), which ends an exact
        fit's run. The error is the gap over F(x), or over 1e-12·F(0) if that is larger.
        """
        if self._assessed_at[0] is not x or self._assessed_at[1] is not y:
            z, gradient = self._evaluate(x)
            u, residual = self.D.apply(x), gradient + self.D.adjoint(y)
            loss, floor = self.loss.value(z), 1e-12 * self._fun_at_zero
            scaled = residual / self._force_scale(max(loss, floor))
            penalty, pairing, residual2, scaled2, x2 = self.context.dots(
                self.penalty_terms(u), (y, u), (residual, residual), (scaled, scaled), (x, x)
            )
            fun = loss + penalty
            reach = max(math.sqrt(x2), self.length)
            bound = max(penalty - pairing, 0.0) + math.sqrt(residual2) * reach
            error = min(max(bound, scaled2 * fun), fun) / max(fun, floor) if bound else 0.0
            self._assessment, self._assessed_at = Assessment(fun, bound, error), (x, y)
        return self._assessment

    def zero_blocks(self, x: Array, y: Array, error: float) -> Array:
        """Whether each block of Dx is zero at the solution that (x, y) approximates.

        Dx is never exactly sparse, and an averaged y never quite reaches its sphere. But one more
        dual step leaves the ball just where the prox of h would leave the block non-zero.

        Where blocks share variables, y is not unique, and a zero block's part of it may rest on the
        sphere. What is left of the error then carries it a little outside, which is allowed for.
        """
        moved = y + self.L / self.d**2 * self.D.apply(x)
        allowance = min(max(100 * error, 1e-6), 1e-3)
        return self.context.groups.group_norms(moved, self.groups) <= (1 + allowance) * self.radii

    def _force_scale(self, loss: float) -> Array:
        """For each variable, the force sⱼ beside which its residual must be small.

        `bound` assumes that x has come most of its way. If A's columns are far from centred, or
        differ greatly in size, x barely moves, and `bound` is tiny far from the optimum. But a
        residual is then as large as the penalty's hardest pull on its variable. For the lasso,
        F·max (rⱼ/λ)² is about what making y and f′(Ax) feasible adds to the duality gap.

        A variable that the penalty leaves free is judged by a share of the loss's hardest pull,
        ‖Aⱼ‖√(2ℓf). If a column's mean is μ times its spread, a stalled run's residuals are only 1/μ
        of that pull, in the other columns too. So the share shrinks with μ, for all variables.
        """
        by_loss = 2 * self.loss.curvature * loss * self._loss_pulls2
        return self.context.xp.sqrt(self._penalty_pulls2 + by_loss + sys.float_info.min)

    def _evaluate(self, x: Array) -> Evaluation:
        if self._evaluated_at is not x:
            self._evaluation, self._evaluated_at = self.A.evaluate(x, self.loss), x
        return self._evaluation

    def _measure(self, structure: PenaltyStructure) -> None:
        z, gradient = self._evaluate(self.origin)
        self._fun_at_zero = self.loss.value(z)
        moving = (gradient != 0).astype("float64")
        gradient2, radius2, movers = self.context.dots(
            (gradient, gradient), (self.radii, self.radii), (moving, moving)
        )
        self.trivial = movers == 0
        self.dual_radius = math.sqrt(radius2)
        self.L = self.d = self.length = self.weight = 1.0
        self._loss_pulls2 = self._penalty_pulls2 = self.origin
        if self.trivial:
            return
        norm, pull = spectral_norm(self.A), math.sqrt(gradient2)
        self.L = self.loss.curvature * norm * norm
        require_safe_scales(norm, self._fun_at_zero, self.L, pull)
        require_safe_strength(self.dual_radius)
        # Any positive number bounds the norm of a D with no rows.
        self.d = structure.norm or spectral_norm(self.D) or 1.0
        self.length = pull / self.L
        self.weight = min(self.dual_radius, pull / self.d) / self.length
        norms2, offsets2 = column_norms_and_offsets(self.A)
        excess = self.context.xp.maximum(offsets2 / _HARMLESS_OFFSET**2 - 1, 0.0)
        (total_excess,) = self.context.dots((excess, self.context.xp.ones_like(excess)))
        self._loss_pulls2 = _FREE_SHARE**2 / (1 + total_excess) * norms2
        row_radii = self.context.xp.asarray(np.repeat(structure.radii, np.diff(structure.starts)))
        self._penalty_pulls2 = squared_column_norms(
            self.D, lambda probe: self.D.adjoint(row_radii * probe)
        )
