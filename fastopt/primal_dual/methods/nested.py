"""The iteration that spends the fewest gradients."""

from __future__ import annotations

from fastopt.primal_dual.methods.protocol import Iterates, extrapolate
from fastopt.primal_dual.problem import Problem
from fastopt_kernels.arrays import Array

_MOST_INNER_STEPS = 50
_ROUNDING = 1e-15  # A duality gap this small, beside h itself, cannot be told from zero.


class Nested:
    """FISTA with full momentum and restarts, whose prox is found by accelerated ascent in the dual.

    With τ = 1/L, σ = L/d² and c = z − τg(z), the inner steps j = 1, 2, … are

        w = y + (j − 1)/(j + 2)·(y − y⁻),   y⁺ = Π(w + σD(c − τDᵀw)),   x⁺ = c − τDᵀy⁺

    until h(Dx⁺) − ⟨y⁺, Dx⁺⟩ ≤ ‖x⁺ − z‖²/(4τ). D(c − τDᵀw) is the same extrapolation of the last
    two Dx⁺, so that an inner step costs one product by D and one by Dᵀ.

    Then z⁺ = x⁺ + (x⁺ − x), unless ⟨x⁺ − z, x⁺ − x⟩ < 0 shows that the momentum has carried x
    uphill, when z⁺ = x⁺. This greedy rule spends no steps on building momentum up after a restart.
    """

    def start(self, problem: Problem, x: Array, y: Array, horizon: int) -> Iterates:
        D, tau, sigma = problem.D, 1 / problem.L, problem.L / problem.d**2
        z, push = x, tau * D.adjoint(y)
        while True:
            c = z - tau * problem.gradient(z)
            y_before = y
            u_before = u = D.apply(c - push)
            for j in range(1, _MOST_INNER_STEPS + 1):
                momentum = (j - 1) / (j + 2)
                w, ascent = extrapolate(y, y_before, momentum), extrapolate(u, u_before, momentum)
                y_before, y = y, problem.ascend(w, ascent, sigma)
                push = tau * D.adjoint(y)
                x_new = c - push
                u_before, u = u, D.apply(x_new)
                move, advance = x_new - z, x_new - x
                penalty, pairing, move2, agreement = problem.site.dots(
                    problem.penalty_terms(u), (y, u), (move, move), (move, advance)
                )
                if not penalty - pairing > move2 / (4 * tau) + _ROUNDING * penalty:
                    break
            x, z = x_new, x_new if agreement < 0 else x_new + advance
            yield x, y
