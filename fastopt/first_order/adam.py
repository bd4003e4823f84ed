"""Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad."""

from __future__ import annotations

import math
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from fastopt import _checks
from fastopt.first_order.optimizer import Optimizer, Schedule
from fastopt.first_order.rule import Rule, checked_rule, step_array, usable_eps
from fastopt.first_order.tensors import Guard
from fastopt_kernels.interface.first_order import AdamCoefficients, MomentCoefficients

EpsMode: TypeAlias = Literal["corrected", "uncorrected"]


class AdamRule(NamedTuple):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    eps_mode: EpsMode = "corrected"
    weight_decay: float = 0.0
    decoupled_weight_decay: bool = False
    amsgrad: bool = False
    maximize: bool = False

    def checked(self) -> AdamRule:
        return AdamRule(
            _checked_betas(self.betas),
            _checks.number("eps", self.eps, above=0),
            _checks.choice("eps_mode", self.eps_mode, ("corrected", "uncorrected")),
            _checks.number("weight_decay", self.weight_decay, at_least=0),
            _checks.flag("decoupled_weight_decay", self.decoupled_weight_decay),
            _checks.flag("amsgrad", self.amsgrad),
            _checks.flag("maximize", self.maximize),
        )

    def moments(self) -> dict[str, float]:
        names = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
        return dict.fromkeys(names if self.amsgrad else names[:2], 0.0)

    def coefficients(self, lr: float, step: int, dtype: np.dtype[Any]) -> AdamCoefficients:
        (beta1, beta2), eps, eps_mode, weight_decay, decoupled, _, maximize = self
        step_size, root_correction = lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
        corrected = eps_mode == "corrected"
        values = (
            -1.0 if maximize else 1.0,
            0.0 if decoupled else weight_decay,
            1 - lr * weight_decay if decoupled else 1.0,
            beta1,
            1 - beta1,
            beta2,
            1 - beta2,
            step_size if corrected else step_size * root_correction,
            1 / root_correction if corrected else 1.0,
            usable_eps(eps, dtype),
        )
        # The class's own constructor, with keywords, would add a tenth to a small step's time.
        return tuple.__new__(AdamCoefficients, values)


class _MomentsAlone(NamedTuple):
    beta1: float
    beta2: float

    def coefficients(self, lr: float, step: int, dtype: np.dtype[Any]) -> MomentCoefficients:
        return MomentCoefficients(self.beta1, 1 - self.beta1, self.beta2, 1 - self.beta2)


def _checked_betas(betas: Any) -> tuple[float, float]:
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise TypeError(f"betas must be a pair of numbers, got {betas!r}") from None
    return (
        _checks.number("betas[0]", beta1, at_least=0, below=1),
        _checks.number("betas[1]", beta2, at_least=0, below=1),
    )


def adam_moments(
    grad: Any, exp_avg: Any, exp_avg_sq: Any, *, betas: tuple[float, float] = (0.9, 0.999)
) -> None:
    """Update Adam's two moments in place, in one pass, and move no parameter.

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) g²

    Example:
        >>> import fastopt, numpy as np
        >>> m, v = np.zeros(2), np.zeros(2)
        >>> fastopt.adam_moments([2.0, -4.0], m, v, betas=(0.5, 0.75))
        >>> m, v
        (array([ 1., -2.]), array([1., 4.]))
    """
    rule = _MomentsAlone(*_checked_betas(betas))
    step_array(rule, 0.0, 1, grad, [exp_avg, exp_avg_sq], ("exp_avg", "exp_avg_sq"))


def adam_step(
    param: Any,
    grad: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    *,
    step: int,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    eps_mode: EpsMode = "corrected",
    weight_decay: float = 0.0,
    decoupled_weight_decay: bool = False,
    max_exp_avg_sq: Any = None,
    maximize: bool = False,
) -> None:
    """Take one Adam step in place, in one pass over the arrays.

    With the moments updated as in `adam_moments`, c₁ = 1 − β₁ᵗ and c₂ = 1 − β₂ᵗ:

        x ← x − lr (m / c₁) / (√(v / c₂) + ε)      "corrected", as in PyTorch and optax
        x ← x − lr (√c₂ / c₁) m / (√v + ε)         "uncorrected", TensorFlow 1's epsilon-hat

    NaN passes through. In float32, keep ε well above 1e-21, below which g² vanishes while g does
    not; and a gradient above about 1e20 overflows v, which freezes that element.

    Args:
        param: x, written.
        grad: g, only read.
        exp_avg: m, written. It starts at zero.
        exp_avg_sq: v, written. It starts at zero.
        step: t, counting from 1.
        lr: The learning rate.
        betas: β₁ and β₂, each in [0, 1).
        eps: ε, above zero.
        eps_mode: Which of the two formulas.
        weight_decay: Adds weight_decay · x to the gradient.
        decoupled_weight_decay: Instead shrink x by lr · weight_decay · x, as AdamW does.
        max_exp_avg_sq: For AMSGrad, the largest v so far: written, and used in place of v.
        maximize: Negate the gradient first.

    Example:
        >>> import fastopt, numpy as np
        >>> x, m, v = np.ones(2), np.zeros(2), np.zeros(2)
        >>> fastopt.adam_step(x, [3.0, -0.5], m, v, step=1, lr=0.1)
        >>> x.round(6)
        array([0.9, 1.1])
    """
    written = [param, exp_avg, exp_avg_sq]
    if amsgrad := max_exp_avg_sq is not None:
        written.append(max_exp_avg_sq)
    rule = checked_rule(
        AdamRule, betas, eps, eps_mode, weight_decay, decoupled_weight_decay, amsgrad, maximize
    )
    step_array(rule, lr, step, grad, written, ("param", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"))


class Adam(Optimizer):
    """`adam_step` over many arrays, with PyTorch's keywords, defaults and results.

    Args:
        params: An array, or a sequence or dict of arrays, stepped in place.
        lr: A number, or a function of the step.
        amsgrad: Divide by the largest second moment so far.
        max_grad_norm: Step as if the gradients had been clipped to this global norm.
        skip_nonfinite: Skip a step whose gradients are not all finite.

    The other keywords are `adam_step`'s.

    Example:
        >>> import fastopt, numpy as np
        >>> params = {"weight": np.ones(2), "bias": np.zeros(1, "float32")}
        >>> optimizer = fastopt.Adam(params, lr=0.1, max_grad_norm=1.0)
        >>> optimizer.step({"weight": [3.0, -4.0], "bias": None})
        StepInfo(applied=True, grad_norm=5.0)
        >>> params["weight"].round(6)
        array([0.9, 1.1])
    """

    def __init__(
        self,
        params: Any,
        *,
        lr: Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_mode: EpsMode = "corrected",
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        amsgrad: bool = False,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        rule = AdamRule(
            betas, eps, eps_mode, weight_decay, decoupled_weight_decay, amsgrad, maximize
        )
        super().__init__(params, rule, lr, Guard(max_grad_norm, skip_nonfinite))


class AdamW(Optimizer):
    """`Adam` with decoupled weight decay, of 0.01 by default: x ← x − lr (Δ + weight_decay · x).

    Example:
        >>> import fastopt, numpy as np
        >>> x = np.ones(1)
        >>> fastopt.AdamW(x, lr=0.1, weight_decay=0.5).step([0.0]).applied, x
        (True, array([0.95]))
    """

    def __init__(
        self,
        params: Any,
        *,
        lr: Schedule = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_mode: EpsMode = "corrected",
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        rule = AdamRule(betas, eps, eps_mode, weight_decay, True, amsgrad, maximize)
        super().__init__(params, rule, lr, Guard(max_grad_norm, skip_nonfinite))

    def _check_rule(self, rule: Rule) -> None:
        if isinstance(rule, AdamRule) and rule.weight_decay and not rule.decoupled_weight_decay:
            raise ValueError("state has coupled weight decay, which AdamW lacks; load it into Adam")
        super()._check_rule(rule)
