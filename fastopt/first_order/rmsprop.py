"""RMSprop (Tieleman and Hinton, 2012), and its centered form (Graves, 2013)."""

from __future__ import annotations

from typing import Any, ClassVar

from fastopt.first_order.one_array import check_momentum_buffer, step_array
from fastopt.first_order.rule import Coefficients, Optimizer, Rule, Schedule, Slot
from fastopt.first_order.settings import FLAG, FRACTION, NOT_NEGATIVE
from fastopt_kernels.formulas import first_order as formulas


class RMSpropRule(Rule):
    KIND = "RMSprop"
    SETTINGS: ClassVar = {
        "alpha": FRACTION,
        "eps": NOT_NEGATIVE,
        "weight_decay": NOT_NEGATIVE,
        "momentum": NOT_NEGATIVE,
        "centered": FLAG,
        "maximize": FLAG,
    }

    def slots(self) -> list[Slot]:
        slots = [Slot("square_avg", sums_squares=True, cancels=self.centered)]
        if self.momentum:
            slots.append(Slot("momentum_buffer"))
        if self.centered:
            slots.append(Slot("grad_avg", cancels=True))
        return slots

    def formula(self, lr: float, step: int) -> Coefficients:
        if self.centered:
            variant = formulas.centered_momentum if self.momentum else formulas.centered_rmsprop
        else:
            variant = formulas.rmsprop_momentum if self.momentum else formulas.rmsprop
        return variant(
            sign=-1.0 if self.maximize else 1.0,
            weight_decay=self.weight_decay,
            lr=lr,
            alpha=self.alpha,
            gain=1 - self.alpha,
            eps=self.eps,
            momentum=self.momentum,
        )


def rmsprop_step(
    param: Any,
    grad: Any,
    square_avg: Any,
    *,
    lr: float,
    alpha: float = 0.99,
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    momentum_buffer: Any = None,
    grad_avg: Any = None,
    maximize: bool = False,
    step: int | None = None,
    seed: int = 0,
) -> None:
    """Take one RMSprop step in place, in one pass, as PyTorch's RMSprop does.

        v ← α v + (1 − α) g²
        m ← α m + (1 − α) g                    if centered; otherwise m is 0
        z ← momentum · z + g / (√|v − m²| + ε)
        x ← x − lr z

    Only rounding can make v − m² negative. PyTorch's step is then NaN. In 16 bits that
    difference could vanish by chance, so the centered form needs v and m in float32 or float64.

    Args:
        param: x, written.
        grad: g, only read.
        square_avg: v, written, as `adam_moments` writes its v. It starts at zero.
        lr: The learning rate.
        alpha: α, in [0, 1].
        eps: ε. If it is 0, an element whose gradients have all been 0 stays where it is.
        weight_decay: Adds weight_decay · x to the gradient.
        momentum: Usually below 1.
        momentum_buffer: z, written. It starts at zero. Give it exactly when momentum is not 0.
        grad_avg: m, written. It starts at zero. Give it for the centered form.
        maximize: Negate the gradient first.
        step: The step's number, counting from 1. 16-bit arrays need it.
        seed: Keys their rounding, as in `adam_step`.

    Example:
        >>> import fastopt, numpy as np
        >>> x, v = np.zeros(2), np.zeros(2)
        >>> fastopt.rmsprop_step(x, [2.0, -4.0], v, lr=0.5, alpha=0.75)
        >>> x.round(6), v
        (array([-1.,  1.]), array([1., 4.]))
    """
    rule = RMSpropRule.of(alpha, eps, weight_decay, momentum, grad_avg is not None, maximize)
    check_momentum_buffer(momentum, momentum_buffer)
    arrays = {"param": param, "square_avg": square_avg}
    if momentum:
        arrays["momentum_buffer"] = momentum_buffer
    if rule.centered:
        arrays["grad_avg"] = grad_avg
    step_array(rule, lr, step, grad, list(arrays.values()), list(arrays), seed)


class RMSprop(Optimizer):
    """`rmsprop_step` over many arrays, with PyTorch's keywords, defaults and results.

    `centered` divides by the gradient's standard deviation, not by its root mean square. It then
    keeps float32 moments for 16-bit parameters. The other keywords are as in `Adam`.

    Example:
        >>> import fastopt, numpy as np
        >>> x = np.zeros(1)
        >>> fastopt.RMSprop(x, lr=0.5, alpha=0.5, centered=True).step([3.0]).applied, x.round(6)
        (True, array([-1.]))
    """

    def __init__(
        self,
        params: Any,
        *,
        lr: Schedule = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        moment_dtype: Any = None,
        seed: int = 0,
    ) -> None:
        super().__init__(RMSpropRule, locals())
