"""The iterations with constant step sizes. Π projects onto the dual's balls, and g = Aᵀf′(A·)."""

import math

from fastopt import _checks
from fastopt.primal_dual.methods.problem import SaddleProblem
from fastopt.primal_dual.methods.protocol import Iterates, blend, positive_or_none
from fastopt_kernels.arrays import Array

_SHARE_OF_BOUND = 0.9
_FBF_SLACK = 0.01  # Boţ and Csetnek's ε.


class ForwardBackward:
    """Ko, Yu and Won's family: κ = 0 is Loris-Verhoeven, and κ = −1 is Condat-Vũ.

        ŷ = Π(y + σD[x − τ(1 − κ)(g(x) + Dᵀy)])
        x̂ = x − τ(g(x) + Dᵀ[(1 + κ)ŷ − κy])
        (x, y) += ρ(x̂ − x, ŷ − y)

    With t = τL/2 and s = στd², it converges if t < 1, s < (1 − t)/(1 − (1 − κ²)t) and
    ρ < 2 − t(1 − (1 − κ²)s)/(1 − s).
    """

    def __init__(
        self,
        kappa: float = 0.0,
        tau: float | None = None,
        sigma: float | None = None,
        relaxation: float | None = None,
        average: bool = False,
    ) -> None:
        self.kappa = _checks.number("kappa", kappa, at_least=-1, at_most=1)
        self.tau = positive_or_none("tau", tau)
        self.sigma = positive_or_none("sigma", sigma)
        self.relaxation = positive_or_none("relaxation", relaxation)
        self.average = _checks.flag("average", average)

    def start(self, problem: SaddleProblem, x: Array, y: Array, horizon: int) -> Iterates:
        L, d2, skew = problem.L, problem.d**2, 1 - self.kappa**2
        tau = _below("tau", self.tau, 2 / L)
        t = tau * L / 2
        sigma = _below("sigma", self.sigma, (1 - t) / (1 - skew * t) / (tau * d2))
        s = sigma * tau * d2
        rho = _below("relaxation", self.relaxation, 2 - t * (1 - skew * s) / (1 - s))
        iterates = self._iterate(problem, x, y, tau, sigma, rho)
        return _running_mean(iterates, x, y) if self.average else iterates

    def _iterate(
        self, problem: SaddleProblem, x: Array, y: Array, tau: float, sigma: float, rho: float
    ) -> Iterates:
        D, kappa = problem.D, self.kappa
        pull = D.adjoint(y)  # Dᵀy, which is relaxed along with y.
        while True:
            g = problem.gradient(x)
            y_hat = problem.ascend(y, D.apply(x - tau * (1 - kappa) * (g + pull)), sigma)
            pull_hat = D.adjoint(y_hat)
            x = x - rho * tau * (g + blend(pull, pull_hat, 1 + kappa))
            y, pull = blend(y, y_hat, rho), blend(pull, pull_hat, rho)
            yield x, y_hat


class ForwardBackwardForward:
    """Boţ and Csetnek's inertial method, with two gradients a step. ⁻ marks the previous iterate.

        x̃ = x − τ(g(x) + Dᵀy) + α₁(x − x⁻)
        ỹ = Π(y + σDx + α₁(y − y⁻))
        x⁺ = x̃ + τ(Dᵀ(y − ỹ) + g(x) − g(x̃)) + α₂(x − x⁻)
        y⁺ = ỹ + σD(x̃ − x) + α₂(y − y⁻)

    With σ = ω²τ, it converges if (τ(L + ωd))² < (1 − 12α₂² − 9(α₁ + α₂))/(12α₂² + 8(α₁ + α₂) + 2).
    """

    def __init__(
        self,
        alpha1: float = 0.01,
        alpha2: float = 0.01,
        tau: float | None = None,
        weight: float | None = None,
    ) -> None:
        self.alpha1 = _checks.number("alpha1", alpha1, at_least=0, below=1)
        self.alpha2 = _checks.number("alpha2", alpha2, at_least=0, below=1)
        self.tau = positive_or_none("tau", tau)
        self.weight = positive_or_none("weight", weight)
        self._room = 1 - 12 * self.alpha2**2 - 9 * (self.alpha1 + self.alpha2)
        if self._room <= 0:
            raise ValueError(
                f"alpha1={alpha1!r} and alpha2={alpha2!r} break the convergence condition; "
                "12·alpha2² + 9·(alpha1 + alpha2) must be below 1"
            )

    def start(self, problem: SaddleProblem, x: Array, y: Array, horizon: int) -> Iterates:
        omega = self.weight or problem.weight
        lipschitz = problem.L + omega * problem.d
        if self.tau is None:
            tau = self._chi(min(_FBF_SLACK, self._room / 8)) / lipschitz
        else:
            tau = _below("tau", self.tau, self._chi(0.0) / lipschitz)
        return self._iterate(problem, x, y, tau, omega * omega * tau)

    def _chi(self, slack: float) -> float:
        load = 12 * self.alpha2**2 + 8 * (self.alpha1 + self.alpha2)
        return math.sqrt((self._room - 4 * slack) / (load + 4 * slack + 2))

    def _iterate(
        self, problem: SaddleProblem, x: Array, y: Array, tau: float, sigma: float
    ) -> Iterates:
        D, alpha1, alpha2 = problem.D, self.alpha1, self.alpha2
        x_before, y_before = x, y
        while True:
            dx, dy = x - x_before, y - y_before
            x_before, y_before = x, y
            g = problem.gradient(x)
            x_trial = x - tau * (g + D.adjoint(y)) + alpha1 * dx
            y_trial = problem.ascend(y + alpha1 * dy, D.apply(x), sigma)
            correction = D.adjoint(y - y_trial) + g - problem.gradient(x_trial)
            y = y_trial + sigma * D.apply(x_trial - x) + alpha2 * dy
            x = x_trial + tau * correction + alpha2 * dx
            yield x, y_trial


def _running_mean(iterates: Iterates, x_mean: Array, y_mean: Array) -> Iterates:
    """The mean of iterates 1 to k. The start has no weight in it."""
    for k, (x, y) in enumerate(iterates, start=1):
        x_mean, y_mean = blend(x_mean, x, 1 / k), blend(y_mean, y, 1 / k)
        yield x_mean, y_mean


def _below(name: str, given: float | None, bound: float) -> float:
    if given is None:
        return _SHARE_OF_BOUND * bound
    if given >= bound:
        raise ValueError(
            f"{name}={given!r} breaks the convergence condition; "
            f"for this problem and these options it must be below {bound:.6g}"
        )
    return given
