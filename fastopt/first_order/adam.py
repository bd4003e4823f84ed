"""Adam (Kingma and Ba, 2015), AdamW (Loshchilov and Hutter, 2019) and AMSGrad."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal, TypeAlias

from fastopt.first_order.one_array import step_array
from fastopt.first_order.rule import Coefficients, Optimizer, Rule, Schedule, Slot
from fastopt.first_order.settings import DECAY, FLAG, NOT_NEGATIVE, one_of
from fastopt_kernels.formulas import first_order as formulas

EpsMode: TypeAlias = Literal["corrected", "uncorrected"]

_MOMENTS = Slot("exp_avg"), Slot("exp_avg_sq", sums_squares=True)


def _betas(name: str, betas: Any) -> tuple[float, float]:
    try:
        beta1, beta2 = betas
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a pair of numbers, got {betas!r}") from None
    return DECAY(f"{name}[0]", beta1), DECAY(f"{name}[1]", beta2)


class AdamRule(Rule):
    KIND = "Adam"
    SETTINGS: ClassVar = {
        "betas": _betas,
        "eps": NOT_NEGATIVE,
        "eps_mode": one_of("corrected", "uncorrected"),
        "weight_decay": NOT_NEGATIVE,
        "decoupled_weight_decay": FLAG,
        "amsgrad": FLAG,
        "maximize": FLAG,
    }

    def slots(self) -> list[Slot]:
        largest = [Slot("max_exp_avg_sq", sums_squares=True)] if self.amsgrad else []
        return [*_MOMENTS, *largest]

    def formula(self, lr: float, step: int) -> Coefficients:
        (beta1, beta2), decoupled = self.betas, self.decoupled_weight_decay
        step_size, root_correction = lr / (1 - beta1**step), math.sqrt(1 - beta2**step)
        corrected = self.eps_mode == "corrected"
        values = (
            -1.0 if self.maximize else 1.0,
            0.0 if decoupled else self.weight_decay,
            1 - lr * self.weight_decay if decoupled else 1.0,
            beta1,
            1 - beta1,
            beta2,
            1 - beta2,
            step_size if corrected else step_size * root_correction,
            1 / root_correction if corrected else 1.0,
            self.eps,
        )
        # The class's own constructor, with keywords, would add a tenth to a small step's time.
        return tuple.__new__(formulas.amsgrad if self.amsgrad else formulas.adam, values)


def plain_adam(betas: tuple[float, float], eps: float, eps_mode: EpsMode, maximize: bool) -> Rule:
    """Adam with neither weight decay nor AMSGrad."""
    return AdamRule.of(betas, eps, eps_mode, 0.0, False, False, maximize)


class _MomentsAlone(Rule):
    SETTINGS: ClassVar = {"betas": _betas}

    def slots(self) -> list[Slot]:
        return list(_MOMENTS)

    def formula(self, lr: float, step: int) -> Coefficients:
        beta1, beta2 = self.betas
        return formulas.adam_moments(beta1, 1 - beta1, beta2, 1 - beta2)


def adam_moments(
    grad: Any,
    exp_avg: Any,
    exp_avg_sq: Any,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    step: int | None = None,
    seed: int = 0,
) -> None:
    """Update Adam's two moments in place, in one pass, and move no parameter.

        m ← β₁ m + (1 − β₁) g
        v ← β₂ v + (1 − β₂) g²

    A v beyond the dtype's range is stored as −v / 2¹⁶⁰ (2¹²⁸⁰ in float64) until it fits again.
    16-bit moments need `step`, which with `seed` keys their rounding, as in `adam_step`.

    Example:
        >>> import fastopt, numpy as np
        >>> m, v = np.zeros(2), np.zeros(2)
        >>> fastopt.adam_moments([2.0, -4.0], m, v, betas=(0.5, 0.75))
        >>> m, v
        (array([ 1., -2.]), array([1., 4.]))
    """
    rule = _MomentsAlone.of(betas)
    step_array(rule, 0.0, step, grad, [exp_avg, exp_avg_sq], ("exp_avg", "exp_avg_sq"), seed)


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
    seed: int = 0,
) -> None:
    """Take one Adam step in place, in one pass over the arrays.

    With the moments updated as in `adam_moments`, c₁ = 1 − β₁ᵗ and c₂ = 1 − β₂ᵗ:

        x ← x − lr (m / c₁) / (√(v / c₂) + ε)      "corrected", as in PyTorch and optax
        x ← x − lr (√c₂ / c₁) m / (√v + ε)         "uncorrected", TensorFlow 1's epsilon-hat

    NaN passes through. Beside float32, any array may be bfloat16 or float16, but v not float16.
    The arithmetic is then in float32, and what is stored in 16 bits is rounded stochastically.

    Args:
        param: x, written.
        grad: g, only read.
        exp_avg: m, written. It starts at zero.
        exp_avg_sq: v, written, as by `adam_moments`. It starts at zero.
        step: t, counting from 1.
        lr: The learning rate.
        betas: β₁ and β₂, each in [0, 1).
        eps: ε. If it is 0, an element whose gradients have all been 0 stays where it is.
        eps_mode: Which of the two formulas.
        weight_decay: Adds weight_decay · x to the gradient.
        decoupled_weight_decay: Instead shrink x by lr · weight_decay · x, as AdamW does.
        max_exp_avg_sq: For AMSGrad, the largest v so far: written, and used in place of v.
        maximize: Negate the gradient first.
        seed: With `step`, it keys the rounding. Give each tensor its own.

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
    rule = AdamRule.of(
        betas, eps, eps_mode, weight_decay, decoupled_weight_decay, amsgrad, maximize
    )
    if step is None:
        raise TypeError("step must be an integer, got None")
    names = "param", "exp_avg", "exp_avg_sq", "max_exp_avg_sq"
    step_array(rule, lr, step, grad, written, names, seed)


class Adam(Optimizer):
    """`adam_step` over many arrays, with PyTorch's keywords, defaults and results.

    Args:
        params: An array, or nested dicts, lists and tuples of them, stepped in place.
        lr: A number, or a function of the step.
        amsgrad: Divide by the largest second moment so far.
        max_grad_norm: Step as if the gradients had been clipped to this global norm.
        skip_nonfinite: Skip a step whose gradients are not all finite.
        moment_dtype: bfloat16 or float32. By default the parameter's, but float32 for float16.
        seed: Keys the stochastic rounding of what is stored in 16 bits.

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
        moment_dtype: Any = None,
        seed: int = 0,
    ) -> None:
        super().__init__(AdamRule, locals())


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
        moment_dtype: Any = None,
        seed: int = 0,
    ) -> None:
        super().__init__(AdamRule, locals() | {"decoupled_weight_decay": True})

    def _check_rule(self, rule: Rule, lr: Schedule) -> None:
        if rule.weight_decay and not rule.decoupled_weight_decay:
            raise ValueError("state has coupled weight decay, which AdamW lacks; load it into Adam")
        super()._check_rule(rule, lr)
