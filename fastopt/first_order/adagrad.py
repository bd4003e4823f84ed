"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fastopt import _checks
from fastopt.first_order.optimizer import Optimizer, Schedule
from fastopt.first_order.rule import checked_rule, step_array, usable_eps
from fastopt.first_order.tensors import Guard
from fastopt_kernels.interface.first_order import AdagradCoefficients

EpsMode: TypeAlias = Literal["outside", "inside"]

_DEFAULT_EPS: dict[EpsMode, float] = {"outside": 1e-10, "inside": 1e-7}


class AdagradRule(NamedTuple):
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: Any = None  # A float once checked.
    eps_mode: EpsMode = "outside"
    maximize: bool = False

    def checked(self) -> AdagradRule:
        eps_mode = _checks.choice("eps_mode", self.eps_mode, _DEFAULT_EPS)
        return AdagradRule(
            _checks.number("lr_decay", self.lr_decay, at_least=0),
            _checks.number("weight_decay", self.weight_decay, at_least=0),
            _checks.number("initial_accumulator_value", self.initial_accumulator_value, at_least=0),
            _DEFAULT_EPS[eps_mode]
            if self.eps is None
            else _checks.number("eps", self.eps, above=0),
            eps_mode,
            _checks.flag("maximize", self.maximize),
        )

    def moments(self) -> dict[str, float]:
        return {"sum": self.initial_accumulator_value}

    def coefficients(self, lr: float, step: int, dtype: np.dtype[Any]) -> AdagradCoefficients:
        eps = usable_eps(self.eps, dtype)
        return AdagradCoefficients(
            sign=-1.0 if self.maximize else 1.0,
            weight_decay=self.weight_decay,
            lr=lr / (1 + (step - 1) * self.lr_decay),
            eps_inside=eps if self.eps_mode == "inside" else 0.0,
            eps_outside=eps if self.eps_mode == "outside" else 0.0,
        )


def adagrad_step(
    param: Any,
    grad: Any,
    grad_sq_sum: Any,
    *,
    lr: float,
    eps: float | None = None,
    eps_mode: EpsMode = "outside",
    lr_decay: float = 0.0,
    weight_decay: float = 0.0,
    maximize: bool = False,
    step: int | None = None,
) -> None:
    """Take one Adagrad step in place, in one pass.

        G ← G + g²
        x ← x − lr g / (√G + ε)      "outside", as in PyTorch; ε is 1e-10 by default
        x ← x − lr g / √(G + ε)      "inside", as in optax; ε is 1e-7 by default

    The two ε are not interchangeable: at 1e-10 and g = 1e-12, the steps differ 100,000-fold.

    Args:
        param: x, written.
        grad: g, only read.
        grad_sq_sum: G, written. PyTorch starts it at zero, and optax at 0.1.
        lr: The learning rate.
        eps: ε, above zero.
        eps_mode: Which of the two formulas.
        lr_decay: Divides lr by 1 + (step − 1) · lr_decay. It needs `step`.
        weight_decay: Adds weight_decay · x to the gradient.
        maximize: Negate the gradient first.
        step: The step's number, counting from 1.

    Example:
        >>> import fastopt, numpy as np
        >>> x, squares = np.zeros(1), np.array([16.0])
        >>> fastopt.adagrad_step(x, [3.0], squares, lr=1.0)
        >>> x.round(6), squares
        (array([-0.6]), array([25.]))
    """
    rule = checked_rule(AdagradRule, lr_decay, weight_decay, 0.0, eps, eps_mode, maximize)
    if lr_decay and step is None:
        raise ValueError("lr_decay needs step; got None")
    written = [param, grad_sq_sum]
    step_array(rule, lr, 1 if step is None else step, grad, written, ("param", "grad_sq_sum"))


class Adagrad(Optimizer):
    """`adagrad_step` over many arrays, with PyTorch's keywords, defaults and results.

    G starts at `initial_accumulator_value`. `params`, `lr`, `max_grad_norm` and `skip_nonfinite`
    are as in `Adam`.

    Example:
        >>> import fastopt, numpy as np
        >>> x = np.zeros(1)
        >>> fastopt.Adagrad(x, skip_nonfinite=True).step([np.nan]), x
        (StepInfo(applied=False, grad_norm=nan), array([0.]))
    """

    def __init__(
        self,
        params: Any,
        *,
        lr: Schedule = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float | None = None,
        eps_mode: EpsMode = "outside",
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        rule = AdagradRule(
            lr_decay, weight_decay, initial_accumulator_value, eps, eps_mode, maximize
        )
        super().__init__(params, rule, lr, Guard(max_grad_norm, skip_nonfinite))
