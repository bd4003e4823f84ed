"""The element-wise rules. Their state dicts load to and from those of PyTorch's namesakes.

Each takes its namesake's arguments, in the same order. `foreach` and `fused` select nothing, since
every step is fused. The extra keywords are those of the class of the same name in `fastopt`.
"""

from __future__ import annotations

from typing import ClassVar

import torch
from torch.optim.optimizer import ParamsT

from fastopt._state.fields import SavedFields
from fastopt.first_order import adagrad, adam
from fastopt.first_order.lion import LionRule
from fastopt.first_order.rmsprop import RMSpropRule
from fastopt.first_order.sgd import SGDRule
from fastopt.interop.torch.groups import Group
from fastopt.interop.torch.rule_optimizer import RuleOptimizer

Number = float | torch.Tensor  # A tensor has one element, and is read at every step.


class SGD(RuleOptimizer):
    """`torch.optim.SGD` on fastopt's kernels, with the extra keywords of `fastopt.SGD`."""

    _rule_type = SGDRule
    _IMPLIED: ClassVar = {"maximize": False, "nesterov": False}
    _NEEDS_SAVED_STEP = False

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: Number = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        moment_dtype: torch.dtype | str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(locals())

    def _counts_steps(self, param: torch.Tensor, group: Group) -> bool:
        """PyTorch's does not, but the rounding to 16 bits must differ from step to step."""
        return param.itemsize == 2 or group.get("moment_dtype") in ("bfloat16", torch.bfloat16)

    def _formula_step(self, taken: float, is_new: bool) -> int:
        return 1 if is_new else 2  # As in PyTorch, a first step is one that finds no buffer.


class Adam(RuleOptimizer):
    """`torch.optim.Adam` on fastopt's kernels, with the extra keywords of `fastopt.Adam`.

    Example:
        >>> import fastopt, torch
        >>> x = torch.ones(2, requires_grad=True)
        >>> optimizer = fastopt.interop.torch.Adam([x], lr=0.5, max_grad_norm=1.0)
        >>> (x * torch.tensor([3.0, -4.0])).sum().backward()
        >>> optimizer.step()
        >>> x.detach(), optimizer.last_step
        (tensor([0.5000, 1.5000]), StepInfo(applied=True, grad_norm=5.0))
    """

    _rule_type = adam.AdamRule
    _IMPLIED: ClassVar = {
        "amsgrad": False,
        "maximize": False,
        "eps_mode": "corrected",
        "decoupled_weight_decay": False,
    }

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        eps_mode: adam.EpsMode = "corrected",
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        moment_dtype: torch.dtype | str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(locals())


class AdamW(RuleOptimizer):
    """`torch.optim.AdamW` on fastopt's kernels, with the extra keywords of `fastopt.AdamW`."""

    _rule_type = adam.AdamRule
    _IMPLIED = Adam._IMPLIED

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        eps_mode: adam.EpsMode = "corrected",
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        moment_dtype: torch.dtype | str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(locals() | {"decoupled_weight_decay": True})

    def _loaded_groups(self, saved: SavedFields) -> list[Group]:
        """As in PyTorch, the decay is decoupled whatever was saved."""
        return [group | {"decoupled_weight_decay": True} for group in super()._loaded_groups(saved)]


class Adagrad(RuleOptimizer):
    """`torch.optim.Adagrad` on fastopt's kernels, with the extra keywords of `fastopt.Adagrad`."""

    _rule_type = adagrad.AdagradRule
    _IMPLIED: ClassVar = {"maximize": False, "eps_mode": "outside"}
    _STATE_FROM_THE_START = True

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float | None = None,
        foreach: bool | None = None,
        *,
        eps_mode: adagrad.EpsMode = "outside",
        maximize: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        moment_dtype: torch.dtype | str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(locals())

    def share_memory(self) -> None:
        """Move the sums to shared memory, so that several processes can train together."""
        for state in self.state.values():
            if "sum" in state:
                state["sum"].share_memory_()


class RMSprop(RuleOptimizer):
    """`torch.optim.RMSprop` on fastopt's kernels, with the extra keywords of `fastopt.RMSprop`."""

    _rule_type = RMSpropRule
    _IMPLIED: ClassVar = {"maximize": False, "momentum": 0.0, "centered": False}

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        moment_dtype: torch.dtype | str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(locals())


class Lion(RuleOptimizer):
    """`fastopt.Lion` for PyTorch, which has none of its own."""

    _rule_type = LionRule

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-4,
        betas: tuple[Number, Number] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
        moment_dtype: torch.dtype | str | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(locals())
