"""The optimizers that PyTorch has too. Their state dicts load to and from PyTorch's."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from torch.optim.optimizer import ParamsT

from fastopt import _checks
from fastopt._state.format import ADDED_LATER
from fastopt.first_order import adagrad, adam
from fastopt.first_order.lion import LionRule
from fastopt.first_order.rmsprop import RMSpropRule
from fastopt.first_order.rule import Rule, Slot
from fastopt.first_order.sgd import SGDRule
from fastopt.first_order.tensors import Guard, StepInfo, Tensors
from fastopt.interop.torch.base import FusedOptimizer, Group, Members, outgrown_key

# By kind: the settings that PyTorch's parameter groups lack, or lacked in older releases.
_IMPLIED_BY_PYTORCH: dict[str, Group] = {
    "SGD": {"maximize": False},
    "Adam": {"maximize": False, "eps_mode": "corrected", "decoupled_weight_decay": False},
    "Adagrad": {"maximize": False, "eps_mode": "outside"},
}


class _GroupSettings(NamedTuple):
    lr: float
    rule: Rule


class RuleOptimizer(FusedOptimizer):
    """Any element-wise rule, whose settings are the keys of each parameter group."""

    _rule_type: ClassVar[type[Rule]]
    _counts_steps = True

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._guard = Guard(arguments)
        defaults = {"lr": arguments["lr"], **self._rule_type(arguments).as_dict()}
        super().__init__(arguments["params"], defaults)

    def state_dict(self) -> dict[str, Any]:
        """PyTorch's format. A sum that outgrew its dtype is infinite, as it would be there.

        Its true value goes in an extra entry, which only these classes read.
        """
        saved = super().state_dict()
        slots = [slot for group in self.param_groups for slot in self._rule_type(group).slots()]
        for key in {slot.key for slot in slots if slot.sums_squares}:
            for index, state in saved["state"].items():
                sums = state.get(key)
                # A tensor whose storage is freed for offloading has no address.
                if sums is not None and sums.data_ptr() and (outgrown := sums < 0).any():
                    infinite = sums.masked_fill(outgrown, math.inf)
                    saved["state"][index] = state | {
                        key: infinite,
                        outgrown_key(key, sums): sums.clone(),
                    }
        return saved

    def _checked_group(self, group: Mapping[str, Any]) -> _GroupSettings:
        rule = self._rule_type.of(*map(group.__getitem__, self._rule_type.SETTINGS))
        return _GroupSettings(_checks.number("lr", group["lr"], at_least=0), rule)

    def _checked_loaded_group(self, group: Group) -> Any:
        kind = self._rule_type.KIND
        omitted = _IMPLIED_BY_PYTORCH.get(kind, {}) | ADDED_LATER.get(kind, {}).get("settings", {})
        group.update(omitted | group)
        return super()._checked_loaded_group(group)

    def _slots(self, settings: _GroupSettings) -> Sequence[Slot]:
        return settings.rule.slots()

    def _steps_taken(self, members: Members) -> list[int]:
        return [state.get("step", 0) for state in members.states]

    def _apply(
        self, tensors: Tensors, members: Members, settings: list[_GroupSettings]
    ) -> StepInfo:
        def coefficients(key: tuple[int, int], dtype: Any) -> tuple[float, ...]:
            (lr, rule), taken = settings[key[0]], key[1]
            return rule.coefficients(lr, int(taken) + 1, dtype)

        taken = self._steps_taken(members)
        keys = list(zip(members.group_indices, taken, strict=True))
        info = tensors.step(members.grads, self._guard, keys, coefficients)
        if info.applied and self._counts_steps:
            for state, grad, steps in zip(members.states, members.grads, taken, strict=True):
                if grad is not None:
                    state["step"] = steps + 1
        return info


class SGD(RuleOptimizer):
    """`torch.optim.SGD` on fastopt's kernels. The keywords are those of `fastopt.SGD`."""

    _rule_type = SGDRule
    _counts_steps = False  # As in PyTorch, a first step is the one that finds no buffer.

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(locals())

    def _steps_taken(self, members: Members) -> list[int]:
        new = set(map(id, members.unsaved_states))  # Hashing a tensor is slow.
        return [0 if id(param) in new else 1 for param in members.params]


class Adam(RuleOptimizer):
    """`torch.optim.Adam` on fastopt's kernels. The keywords are those of `fastopt.Adam`.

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

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        eps_mode: adam.EpsMode = "corrected",
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(locals())


class AdamW(RuleOptimizer):
    """`torch.optim.AdamW` on fastopt's kernels. The keywords are those of `fastopt.AdamW`."""

    _rule_type = adam.AdamRule

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        eps_mode: adam.EpsMode = "corrected",
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(locals() | {"decoupled_weight_decay": True})

    def _checked_loaded_group(self, group: Group) -> Any:
        group["decoupled_weight_decay"] = True  # As in PyTorch, whatever was saved.
        return super()._checked_loaded_group(group)


class Adagrad(RuleOptimizer):
    """`torch.optim.Adagrad` on fastopt's kernels. The keywords are those of `fastopt.Adagrad`."""

    _rule_type = adagrad.AdagradRule

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0.0,
        weight_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float | None = None,
        *,
        eps_mode: adagrad.EpsMode = "outside",
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(locals())


class RMSprop(RuleOptimizer):
    """`torch.optim.RMSprop` on fastopt's kernels. The keywords are those of `fastopt.RMSprop`."""

    _rule_type = RMSpropRule

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(locals())


class Lion(RuleOptimizer):
    """`fastopt.Lion` for PyTorch, with its keywords."""

    _rule_type = LionRule

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        max_grad_norm: float | None = None,
        skip_nonfinite: bool = False,
    ) -> None:
        super().__init__(locals())
