"""Optimal acceleration with masked products, at the rate O(1/√N)."""

import itertools
import math

import numpy as np

from fastopt import _checks
from fastopt.primal_dual.methods.accelerated import PRESETS, Oracles, Restarted, accelerate
from fastopt.primal_dual.methods.masks import Masked, Masks
from fastopt.primal_dual.methods.problem import SaddleProblem
from fastopt.primal_dual.methods.protocol import Iterates
from fastopt_kernels.arrays import Array

_PILOT_STEPS, _PILOT_DRAWS = 20, 10


class Stochastic:
    """`accelerate` for N steps, with estimates of g, Dx and Dᵀy.

    χ_x and χ_y are the RMS errors of g + Dᵀy and of Dx, and Ω_x and Ω_y are the domains' sizes,
    all measured after a short exact run. With M = N√(N − 1) and χ = ‖(χ_x, χ_y)‖/‖(Ω_x, Ω_y)‖:

        bounded:    τ = Ω_x·k/(2PLΩ_x + QdΩ_y(N − 1) + χ_x·M),  σ = Ω_y·k/(dΩ_x(N − 1) + χ_y·M)
        unbounded:  τ = k/(2PL + Qd(N − 1) + χM),               σ = k/(d(N − 1) + χM)
    """

    def __init__(
        self,
        preset: str = "chen",
        bounded: bool = True,
        mask: str = "samples",
        keep: float = 0.2,
        penalty_mask: str = "elements",
        penalty_keep: float = 1.0,
        seed: int | None = None,
        q: float = 0.3,
        r: float = 0.3,
        s: float = 0.9,
        t: float = 0.9,
    ) -> None:
        self.preset = PRESETS[_checks.choice("preset", preset, PRESETS)]
        self.bounded = _checks.flag("bounded", bounded)
        self.mask = _checks.choice("mask", mask, ("samples", "features", "elements"))
        self.keep = _checks.number("keep", keep, above=0, at_most=1)
        self.penalty_mask = _checks.choice(
            "penalty_mask", penalty_mask, ("rows", "columns", "elements")
        )
        self.penalty_keep = _checks.number("penalty_keep", penalty_keep, above=0, at_most=1)
        # Spawned here, so that every part of a partition gets the same streams.
        entropy = None if seed is None else _checks.count("seed", seed, at_least=0)
        self.seeds = np.random.SeedSequence(entropy).spawn(2)
        s, t = _checks.number("s", s, above=0, below=1), _checks.number("t", t, above=0, below=1)
        q, r = _checks.number("q", q, above=0, below=s), _checks.number("r", r, above=0, below=t)
        self.P, self.Q = self.preset.least_constants(q, r, s, t)

    def start(self, problem: SaddleProblem, x: Array, y: Array, horizon: int) -> Iterates:
        oracles = self.oracles(problem)
        pilot = Restarted().start(problem, x, y, _PILOT_STEPS)
        x_pilot, y_pilot = next(itertools.islice(pilot, _PILOT_STEPS - 1, None))
        size_x = max(math.sqrt(problem.context.dots((x_pilot, x_pilot))[0]), problem.length)
        size_y = problem.dual_radius
        chi_x, chi_y = _noise(problem, oracles, x_pilot, y_pilot)

        N, d, smooth = max(horizon, 2), problem.d, 2 * self.P * problem.L
        M = N * math.sqrt(N - 1)
        if self.bounded:
            tau = size_x / (smooth * size_x + self.Q * d * size_y * (N - 1) + chi_x * M)
            sigma = size_y / (d * size_x * (N - 1) + chi_y * M)
        else:
            chi = math.hypot(chi_x, chi_y) / math.hypot(size_x, size_y)
            tau, sigma = 1 / (smooth + self.Q * d * (N - 1) + chi * M), 1 / (d * (N - 1) + chi * M)
        return accelerate(problem, x, y, self.preset, lambda k: (k * tau, k * sigma), oracles)

    def oracles(self, problem: SaddleProblem) -> Oracles:
        """Unbiased estimates, each from a fresh mask."""
        A, loss, context = problem.A, problem.loss, problem.context
        if loss.logistic and self.mask != "samples":
            raise ValueError(
                f"mask={self.mask!r} gives a biased gradient unless the loss is quadratic; "
                "use mask='samples'"
            )
        masks = Masks(self.keep, self.seeds[0])
        masked = Masked(A, "columns" if self.mask == "features" else "elements", masks)

        def from_samples(x: Array) -> Array:
            # Slicing the kept rows out, unlike multiplying by a mask, saves work.
            kept = np.flatnonzero(masks(A.rows.indices))
            fewer = type(loss)(loss.b[context.xp.asarray(kept)])
            return A.take_rows(kept).evaluate(x, fewer).gradient / self.keep

        def from_masked(x: Array) -> Array:
            return (A if self.mask == "features" else masked).adjoint(masked.apply(x) - loss.b)

        penalty_masks = Masks(self.penalty_keep, self.seeds[1])
        exact = self.penalty_keep == 1
        D = problem.D if exact else Masked(problem.D, self.penalty_mask, penalty_masks)
        return Oracles(from_samples if self.mask == "samples" else from_masked, D.apply, D.adjoint)


def _noise(problem: SaddleProblem, oracles: Oracles, x: Array, y: Array) -> tuple[float, float]:
    """The RMS errors of the estimates of g(x) + Dᵀy and of Dx."""
    descent, ascent = problem.gradient(x) + problem.D.adjoint(y), problem.D.apply(x)
    squares = np.zeros(2)
    for _ in range(_PILOT_DRAWS):
        error_x = oracles.gradient(x) + oracles.adjoint(y) - descent
        error_y = oracles.apply(x) - ascent
        squares += problem.context.dots((error_x, error_x), (error_y, error_y))
    return math.sqrt(squares[0] / _PILOT_DRAWS), math.sqrt(squares[1] / _PILOT_DRAWS)
