"""Gradient descent, with or without momentum (Polyak, 1964)."""

from __future__ import annotations

from typing import Any, ClassVar

from fastopt import _checks
from fastopt.first_order.one_array import check_momentum_buffer, step_array
from fastopt.first_order.rule import Coefficients, Optimizer, Rule, Schedule, Slot
from fastopt.first_order.settings import FLAG, NOT_NEGATIVE
from fastopt_kernels.formulas import first_order as formulas


class SGDRule(Rule):
    KIND = "SGD"
    SETTINGS: ClassVar = {
        "momentum": NOT_NEGATIVE,
        "dampening": _checks.number,
        "weight_decay": NOT_NEGATIVE,
        "nesterov": FLAG,
        "maximize": FLAG,
    }

    def reconcile(self) -> None:
        if self.nesterov and (self.dampening or not self.momentum):
            raise ValueError(
                "nesterov needs a momentum above 0 and no dampening; "
                f"got momentum {self.momentum:g} and dampening {self.dampening:g}"
            )

    def slots(self) -> list[Slot]:
        return [Slot("momentum_buffer")] if self.momentum else []

    def formula(self, lr: float, step: int) -> Coefficients:
        return (formulas.sgd_momentum if self.momentum else formulas.sgd)(
            sign=-1.0 if self.maximize else 1.0,
            weight_decay=self.weight_decay,
            lr=lr,
            momentum=self.momentum,
            gain=1 - self.dampening,
            first_step=float(step == 1),
            nesterov=float(self.nesterov),
            lr_momentum=lr * self.momentum,
        )


def sgd_step(
    param: Any,
    grad: Any,
    momentum_buffer: Any = None,
    *,
    lr: float,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    maximize: bool = False,
    step: int | None = None,
    seed: int = 0,
) -> None:
    """Take one step of gradient descent in place, in one pass, as PyTorch's SGD does.

        z ← momentum · z + (1 − dampening) g       but z ← g when step is 1
        x ← x − lr z                               or x − lr (g + momentum · z), with nesterov

    Args:
        param: x, written.
        grad: g, only read.
        momentum_buffer: z, written. It starts at zero. Give it exactly when momentum is not 0.
        lr: The learning rate.
        momentum: Usually below 1.
        dampening: Usually in [0, 1]. It needs `step`.
        weight_decay: Adds weight_decay · x to the gradient.
        nesterov: Look ahead along the momentum.
        maximize: Negate the gradient first.
        step: The step's number, counting from 1. 16-bit arrays need it.
        seed: Keys their rounding, as in `adam_step`.

    Example:
        >>> import fastopt, numpy as np
        >>> x, z = np.zeros(1), np.zeros(1)
        >>> for _ in range(2):
        ...     fastopt.sgd_step(x, [1.0], z, lr=0.5, momentum=0.5)
        >>> x, z
        (array([-1.25]), array([1.5]))
    """
    rule = SGDRule.of(momentum, dampening, weight_decay, nesterov, maximize)
    check_momentum_buffer(momentum, momentum_buffer)
    if momentum and dampening and step is None:
        raise ValueError("dampening needs step, since the first step is not damped; got None")
    written = [param, momentum_buffer] if momentum else [param]
    step_array(rule, lr, step, grad, written, ("param", "momentum_buffer"), seed)


class SGD(Optimizer):
    """`sgd_step` over many arrays, with PyTorch's keywords, defaults and results.

    The other keywords are as in `Adam`.

    Example:
        >>> import fastopt, numpy as np
        >>> params = [np.ones(2), np.ones(1)]
        >>> optimizer = fastopt.SGD(params, lr=lambda step: 0.5 / step, momentum=0.9)
        >>> optimizer.step([[1.0, 2.0], [-1.0]]).applied, params
        (True, [array([0.5, 0. ]), array([1.5])])
    """

    def __init__(
        self,
        params: Any,
        *,
        lr: Schedule = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        moment_dtype: Any = None,
        seed: int = 0,
    ) -> None:
        super().__init__(SGDRule, locals())
