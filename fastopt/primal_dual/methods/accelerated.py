"""Ko, Yu and Won's optimal acceleration, at the rate O(L/k² + d/k), and its restarted form."""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

from fastopt import _checks
from fastopt.primal_dual.methods.problem import SaddleProblem
from fastopt.primal_dual.methods.protocol import Iterates, blend, extrapolate, positive_or_none
from fastopt_kernels.arrays import Array

StepSizes = Callable[[int], tuple[float, float]]
"""Gives the step sizes (τ, σ) of step k = 1, 2, …"""


class Preset(NamedTuple):
    """A member (α, β) of the family, with the constants that suit it on bounded domains."""

    alpha: float
    beta: float
    P: float
    Q: float

    def least_constants(
        self, q: float, r: float, s: float = 1, t: float = 1
    ) -> tuple[float, float]:
        """The least P and Q for which the convergence proof holds, given q < s and r < t."""
        B = 2 * abs(1 + self.alpha) * abs(1 + self.beta) + self.beta**2 / q
        return 1 / (s - q), max(self.alpha**2 / ((s - q) * r), B / (t - r), 1.0)


PRESETS = {
    "chen": Preset(-1.0, 0.0, 1.0, 1.0),
    "loris-verhoeven": Preset(0.0, 0.0, 1.0, 2.0),
    "midpoint": Preset(-0.5, 0.5, 4 / 3, 10 / 3),
    "condat-vu": Preset(-1.0, 1.0, 2.0, 4.0),
}


class Oracles(NamedTuple):
    """The gradient, and the products by D and Dᵀ, or random estimates of them."""

    gradient: Callable[[Array], Array]
    apply: Callable[[Array], Array]
    adjoint: Callable[[Array], Array]


def accelerate(
    problem: SaddleProblem,
    x: Array,
    y: Array,
    preset: Preset,
    schedule: StepSizes,
    oracles: Oracles | None = None,
) -> Iterates:
    """Yield the averages (x̄, ȳ). With ρ = 2/(k + 1), θ = (k − 1)/k and δ = y − y⁻, step k is

    g  = g((1 − ρ)x̄ + ρx)
    v  = Dᵀ[y + θ((1 + β)τ⁻/τ − β)δ]
    y⁺ = Π(y + σ(D[x − αθ(x − x⁻)] − τ(1 + α)D(g + v)))
    x⁺ = x − τ(g + Dᵀ[y⁺ + β(y⁺ − y) − βθδ])
    (x̄, ȳ) += ρ(x⁺ − x̄, y⁺ − ȳ)
    """
    gradient, D, Dt = oracles or Oracles(problem.gradient, problem.D.apply, problem.D.adjoint)
    alpha, beta = preset.alpha, preset.beta
    x_before = x_mean = x
    y_before = y_mean = y
    tau_before = 0.0
    for k in itertools.count(1):
        tau, sigma = schedule(k)
        rho, theta = 2 / (k + 1), (k - 1) / k
        g = gradient(blend(x_mean, x, rho))
        ascent = D(extrapolate(x, x_before, -alpha * theta))
        if alpha != -1:
            v = Dt(extrapolate(y, y_before, theta * ((1 + beta) * tau_before / tau - beta)))
            ascent = ascent - tau * (1 + alpha) * problem.D.apply(g + v)
        y_new = problem.ascend(y, ascent, sigma)
        y_ahead = y_new + beta * (y_new - y - theta * (y - y_before)) if beta else y_new
        x_before, x = x, x - tau * (g + Dt(y_ahead))
        y_before, y, tau_before = y, y_new, tau
        x_mean, y_mean = blend(x_mean, x, rho), blend(y_mean, y, rho)
        yield x_mean, y_mean


def bounded_schedule(problem: SaddleProblem, P: float, Q: float, omega: float) -> StepSizes:
    L, d = problem.L, problem.d
    return lambda k: (k / (2 * P * L + k * Q * omega * d), omega / d)


class Accelerated:
    """`accelerate` with the paper's step sizes, for the dual-to-primal weight ω.

    bounded:    τ = k/(2PL + kQωd),  σ = ω/d
    unbounded:  τ = k/(2PL + NQωd),  σ = ωk/(Nd), for a run of N steps
    """

    def __init__(
        self,
        preset: str = "chen",
        bounded: bool = True,
        weight: float | None = None,
        q: float | None = None,
        r: float | None = None,
    ) -> None:
        self.preset = PRESETS[_checks.choice("preset", preset, PRESETS)]
        self.bounded = _checks.flag("bounded", bounded)
        self.weight = positive_or_none("weight", weight)
        self.P, self.Q = self.preset.P, self.preset.Q
        if not (bounded and q is None and r is None):
            self.P, self.Q = self.preset.least_constants(
                _checks.number("q", 0.25 if q is None else q, above=0, below=1),
                _checks.number("r", 0.25 if r is None else r, above=0, below=1 if bounded else 0.5),
            )

    def start(self, problem: SaddleProblem, x: Array, y: Array, horizon: int) -> Iterates:
        omega, d, N = self.weight or problem.weight, problem.d, horizon

        def unbounded(k: int) -> tuple[float, float]:
            return k / (2 * self.P * problem.L + N * self.Q * omega * d), omega * k / (N * d)

        schedule = bounded_schedule(problem, self.P, self.Q, omega) if self.bounded else unbounded
        return accelerate(problem, x, y, self.preset, schedule)


class Restarted:
    """Chen's bounded acceleration, restarted and reweighted by the rules of the PDLP solver.

    An average converges at 1/k² even where the iterates converge linearly. Restarting from it,
    whenever it has improved enough or has stopped improving, recovers the linear rate.
    """

    _CHECK_EVERY = 10
    _SUFFICIENT, _NECESSARY, _LONGEST_SHARE = 0.2, 0.8, 0.36

    def start(self, problem: SaddleProblem, x: Array, y: Array, horizon: int) -> Iterates:
        chen, omega, steps = PRESETS["chen"], problem.weight, 0
        while True:
            x_anchor, y_anchor = x, y
            at_anchor, last = problem.assess(x, y).bound, math.inf
            cycle = accelerate(problem, x, y, chen, bounded_schedule(problem, 1, 1, omega))
            for k, (x, y) in enumerate(cycle, start=1):
                yield x, y
                if k % self._CHECK_EVERY == 0:
                    bound = problem.assess(x, y).bound
                    if (
                        bound <= self._SUFFICIENT * at_anchor
                        or last < bound <= self._NECESSARY * at_anchor
                        or k >= self._LONGEST_SHARE * (steps + k)
                    ):
                        steps += k
                        break
                    last = bound
            dx, dy = x - x_anchor, y - y_anchor
            dx2, dy2 = problem.context.dots((dx, dx), (dy, dy))
            if dx2 > 0 and dy2 > 0:
                omega = math.sqrt(omega * math.sqrt(dy2) / math.sqrt(dx2))
