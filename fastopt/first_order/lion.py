"""Lion, the sign of an interpolated momentum (Chen et al., 2023)."""

from __future__ import annotations

from typing import Any, ClassVar

from fastopt.first_order.adam import AdamRule
from fastopt.first_order.one_array import step_array
from fastopt.first_order.rule import Coefficients, Optimizer, Rule, Schedule, Slot
from fastopt.first_order.settings import FLAG, NOT_NEGATIVE
from fastopt_kernels.formulas import first_order as formulas


class LionRule(Rule):
    KIND = "Lion"
    SETTINGS: ClassVar = {
        "betas": AdamRule.SETTINGS["betas"],
        "weight_decay": NOT_NEGATIVE,
        "maximize": FLAG,
    }

    def slots(self) -> list[Slot]:
        return [Slot("exp_avg")]

    def formula(self, lr: float, step: int) -> Coefficients:
        (beta1, beta2), sign = self.betas, -1.0 if self.maximize else 1.0
        return formulas.lion(
            shrink=1 - lr * self.weight_decay,
            lr=lr,
            beta1=beta1,
            gain1=sign * (1 - beta1),
            beta2=beta2,
            gain2=sign * (1 - beta2),
        )


def lion_step(
    param: Any,
    grad: Any,
    exp_avg: Any,
    *,
    lr: float,
    betas: tuple[float, float] = (0.9, 0.99),
    weight_decay: float = 0.0,
    maximize: bool = False,
    step: int | None = None,
    seed: int = 0,
) -> None:
    """Take one Lion step in place, in one pass.

        x ← x − lr (sign(β₁ m + (1 − β₁) g) + weight_decay · x)
        m ← β₂ m + (1 − β₂) g

    The sign of 0 is 0, and NaN passes through. This is `optax.lion`, whose default decay is 1e-3.

    Args:
        param: x, written.
        grad: g, only read.
        exp_avg: m, written. It starts at zero.
        lr: The learning rate. Every element moves this far, so it is usually below Adam's.
        betas: β₁ and β₂, each in [0, 1).
        weight_decay: Decoupled, as in AdamW.
        maximize: Negate the gradient first.
        step: The step's number, counting from 1. 16-bit arrays need it.
        seed: Keys their rounding, as in `adam_step`.

    Example:
        >>> import fastopt, numpy as np
        >>> x, m = np.ones(3), np.zeros(3)
        >>> fastopt.lion_step(x, [300.0, -0.5, 0.0], m, lr=0.25)
        >>> x
        array([0.75, 1.25, 1.  ])
    """
    rule = LionRule.of(betas, weight_decay, maximize)
    step_array(rule, lr, step, grad, [param, exp_avg], ("param", "exp_avg"), seed)


class Lion(Optimizer):
    """`lion_step` over many arrays.

    The other keywords are as in `Adam`.

    Example:
        >>> import fastopt, numpy as np
        >>> x = np.ones(2)
        >>> fastopt.Lion(x, lr=0.25, weight_decay=1.0).step([5.0, -5.0]).applied, x
        (True, array([0.5, 1. ]))
    """

    def __init__(
        self,
        params: Any,
        *,
        lr: Schedule = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        moment_dtype: Any = None,
        seed: int = 0,
    ) -> None:
        super().__init__(LionRule, locals())
