"""Adagrad (Duchi, Hazan and Singer, 2011)."""

from __future__ import annotations

from typing import Any, ClassVar, Literal, TypeAlias

from fastopt.first_order.one_array import step_array
from fastopt.first_order.rule import Coefficients, Optimizer, Rule, Schedule, Slot
from fastopt.first_order.settings import FLAG, NOT_NEGATIVE, one_of, optional
from fastopt_kernels.formulas import first_order as formulas

EpsMode: TypeAlias = Literal["outside", "inside"]


class AdagradRule(Rule):
    KIND = "Adagrad"
    SETTINGS: ClassVar = {
        "lr_decay": NOT_NEGATIVE,
        "weight_decay": NOT_NEGATIVE,
        "initial_accumulator_value": NOT_NEGATIVE,
        "eps": optional(NOT_NEGATIVE),
        "eps_mode": one_of("outside", "inside"),
        "maximize": FLAG,
    }

    def reconcile(self) -> None:
        usual = {"outside": 1e-10, "inside": 1e-7}[self.eps_mode]
        self.eps: float = usual if self.eps is None else self.eps

    def slots(self) -> list[Slot]:
        return [Slot("sum", self.initial_accumulator_value, sums_squares=True)]

    def formula(self, lr: float, step: int) -> Coefficients:
        inside = self.eps_mode == "inside"
        return formulas.adagrad(
            sign=-1.0 if self.maximize else 1.0,
            weight_decay=self.weight_decay,
            lr=lr / (1 + (step - 1) * self.lr_decay),
            eps_inside=self.eps if inside else 0.0,
            eps_outside=0.0 if inside else self.eps,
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
    seed: int = 0,
) -> None:
    """Take one Adagrad step in place, in one pass.

        G ← G + g²
        x ← x − lr g / (√G + ε)      "outside", as in PyTorch; ε is 1e-10 by default
        x ← x − lr g / √(G + ε)      "inside", as in optax; ε is 1e-7 by default

    The two ε are not interchangeable: at 1e-10 and g = 1e-12, the steps differ 100,000-fold.

    Args:
        param: x, written.
        grad: g, only read.
        grad_sq_sum: G, written. PyTorch starts it at zero, and optax at 0.1. Beyond the
            dtype's range it is stored as `adam_moments` stores v.
        lr: The learning rate.
        eps: ε. If it is 0, an element whose gradients have all been 0 stays where it is.
        eps_mode: Which of the two formulas.
        lr_decay: Divides lr by 1 + (step − 1) · lr_decay. It needs `step`.
        weight_decay: Adds weight_decay · x to the gradient.
        maximize: Negate the gradient first.
        step: The step's number, counting from 1. 16-bit arrays need it.
        seed: Keys their rounding, as in `adam_step`.

    Example:
        >>> import fastopt, numpy as np
        >>> x, squares = np.zeros(1), np.array([16.0])
        >>> fastopt.adagrad_step(x, [3.0], squares, lr=1.0)
        >>> x.round(6), squares
        (array([-0.6]), array([25.]))
    """
    rule = AdagradRule.of(lr_decay, weight_decay, 0.0, eps, eps_mode, maximize)
    if lr_decay and step is None:
        raise ValueError("lr_decay needs step; got None")
    written = [param, grad_sq_sum]
    step_array(rule, lr, step, grad, written, ("param", "grad_sq_sum"), seed)


class Adagrad(Optimizer):
    """`adagrad_step` over many arrays, with PyTorch's keywords, defaults and results.

    G starts at `initial_accumulator_value`. The other keywords are as in `Adam`.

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
        moment_dtype: Any = None,
        seed: int = 0,
    ) -> None:
        super().__init__(AdagradRule, locals())
