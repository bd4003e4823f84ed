"""The iteration that spends the fewest gradients."""

from fastopt.primal_dual.methods.problem import SaddleProblem
from fastopt.primal_dual.methods.protocol import Iterates, extrapolate
from fastopt_kernels.arrays import Array

_MOST_INNER_STEPS = 50
_ROUNDING = 1e-15  # A duality gap this small, beside h itself, cannot be told from zero.
_GROWTH, _LONGEST_STEP = 1.1, 4.0


class Nested:
    """FISTA with full momentum and restarts, whose prox is found by accelerated dual ascent.

    With σ = 1/(τd²) and c = z − τg(z), the inner steps j = 1, 2, … are

        w = y + (j − 1)/(j + 2)·(y − y⁻),   y⁺ = Π(w + σD(c − τDᵀw)),   x⁺ = c − τDᵀy⁺

    until h(Dx⁺) − ⟨y⁺, Dx⁺⟩ ≤ ‖x⁺ − z‖²/(4τ). D(c − τDᵀw) is the same extrapolation of the last
    two Dx⁺, so that an inner step costs one product by D and one by Dᵀ.

    Then z⁺ = x⁺ + (x⁺ − x), unless ⟨x⁺ − z, x⁺ − x⟩ < 0 shows that the momentum has carried x
    uphill, when z⁺ = x⁺. This greedy rule spends no steps on building momentum up after a restart.

    τ starts at 1/L. Once blocks are zero, the rest are less curved than L says, so τ may grow.
    """

    def start(self, problem: SaddleProblem, x: Array, y: Array, horizon: int) -> Iterates:
        D, tau = problem.D, 1 / problem.L
        z, pull = x, D.adjoint(y)
        g_at_z = g_at_x = problem.gradient(x)
        while True:
            c, sigma = z - tau * g_at_z, 1 / (tau * problem.d**2)
            y_before = y
            u_before = u = D.apply(c - tau * pull)
            for j in range(1, _MOST_INNER_STEPS + 1):
                lead = (j - 1) / (j + 2)
                w, ascent = extrapolate(y, y_before, lead), extrapolate(u, u_before, lead)
                y_before, y = y, problem.ascend(w, ascent, sigma)
                pull = D.adjoint(y)
                x_new = c - tau * pull
                u_before, u = u, D.apply(x_new)
                move, advance = x_new - z, x_new - x
                penalty, pairing, move2, agreement = problem.context.dots(
                    problem.penalty_terms(u), (y, u), (move, move), (move, advance)
                )
                if not penalty - pairing > move2 / (4 * tau) + _ROUNDING * penalty:
                    break
            x = x_new
            yield x, y

            momentum = 0 if agreement < 0 else 1
            z_new = x + advance if momentum else x
            if problem.loss.logistic:
                g_new = problem.gradient(z_new)
            else:  # g is affine, so g(z) follows from gradients at x, which the checks need anyway.
                g_before, g_at_x = g_at_x, problem.gradient(x)
                g_new = extrapolate(g_at_x, g_before, momentum)
            tau = _next_step(problem, tau, z_new - z, g_new - g_at_z)
            z, g_at_z = z_new, g_new


def _next_step(problem: SaddleProblem, tau: float, dz: Array, dg: Array) -> float:
    """Lengthen τ slowly, up to the inverse of the curvature just seen, ⟨Δg, Δz⟩/‖Δg‖².

    A direction for which τ is too long soon dominates Δg, and so pulls τ back towards 1/L.
    """
    slope, dg2 = problem.context.dots((dg, dz), (dg, dg))
    seen = slope / dg2 if dg2 > 0 else tau
    return max(1 / problem.L, min(_GROWTH * tau, seen, _LONGEST_STEP / problem.L))
