"""The checked settings of the sampling loop."""

from __future__ import annotations

from typing import Any

from fastopt import _checks
from fastopt.first_order.adam import EpsMode, plain_adam
from fastopt.first_order.optimizer import Schedule


class Settings:
    """What, beside the function, the start and the seed, decides a run's result.

    The arguments are those of `stochastic_adam`.

    Attributes:
        rule: Adam's hyper-parameters.
        n_variance_samples: Never None.
        n_draws: How many samples each step needs in all.
    """

    def __init__(
        self,
        lr: Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_mode: EpsMode = "corrected",
        maximize: bool = False,
        n_samples: int = 1,
        n_variance_samples: int | None = None,
        trajectory_every: int | None = 1,
        keep_samples: bool = False,
    ) -> None:
        self.lr: Schedule = lr if callable(lr) else _checks.number("lr", lr, at_least=0)
        self.rule = plain_adam(betas, eps, eps_mode, maximize)
        self.n_samples = _checks.count("n_samples", n_samples)
        self.n_variance_samples = _checks.count(
            "n_variance_samples", n_samples if n_variance_samples is None else n_variance_samples
        )
        self.n_draws = max(self.n_samples, self.n_variance_samples)
        self.trajectory_every = (
            None
            if trajectory_every is None
            else _checks.count("trajectory_every", trajectory_every)
        )
        self.keep_samples = _checks.flag("keep_samples", keep_samples)

    def lr_at(self, step: int) -> float:
        if callable(self.lr):
            return _checks.number(f"lr({step})", self.lr(step), at_least=0)
        return self.lr

    def as_dict(self) -> dict[str, Any]:
        """Plain values, by keyword, for a checkpoint or a report."""
        return {
            "lr": "a function of the step" if callable(self.lr) else self.lr,
            "betas": self.rule.betas,
            "eps": self.rule.eps,
            "eps_mode": self.rule.eps_mode,
            "maximize": self.rule.maximize,
            "n_samples": self.n_samples,
            "n_variance_samples": self.n_variance_samples,
            "trajectory_every": self.trajectory_every,
            "keep_samples": self.keep_samples,
        }
