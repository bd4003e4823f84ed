"""Any element-wise rule as a PyTorch optimizer, whose settings are the keys of each group."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from inspect import unwrap
from itertools import repeat
from operator import is_not
from typing import Any, ClassVar, NamedTuple

import torch

from fastopt import _checks
from fastopt._atomic import StepLock
from fastopt._state.fields import SavedFields
from fastopt._state.format import ADDED_LATER
from fastopt.first_order.guard import Guard, StepInfo, in_one_process
from fastopt.first_order.rule import Coefficients, Rule, Slot
from fastopt.first_order.settings import FLAG, Check
from fastopt.first_order.storage import Storage
from fastopt.interop.torch.fused import FusedOptimizer, GradientOf
from fastopt.interop.torch.groups import Group, States, as_number, current_lr, labels_of
from fastopt.interop.torch.members import Members
from fastopt.interop.torch.step_hooks import may_have_hooks

# PyTorch's choices of an implementation. There is only one here, and it has neither ability.
_UNSUPPORTED = {"capturable": False, "differentiable": False}
IMPLEMENTATION = {"foreach": None, "fused": None, **_UNSUPPORTED}


class GroupSettings(NamedTuple):
    lr: float
    rule: Rule
    group: Mapping[str, Any]


StepKey = tuple[int, float, bool]  # A parameter's group, its steps so far, and if a slot is new.


class RuleOptimizer(FusedOptimizer):
    """Steps each group by `_rule_type`, with that group's settings."""

    _rule_type: ClassVar[type[Rule]]
    _IMPLIED: ClassVar[Group] = {}  # The settings that PyTorch's groups lack, or once lacked.
    _NEEDS_SAVED_STEP: ClassVar = True

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._guard = Guard(arguments)
        super().__init__(arguments["params"], self._defaults(arguments))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_lock"):  # The first release pickled it. A load adds what it lacks.
            self._lock, pickled = StepLock(), self.param_groups[0]
            self.load_state_dict(torch.optim.Optimizer.state_dict(self))
            self.defaults |= {k: it for k, it in self.param_groups[0].items() if k not in pickled}

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """If so, `GradScaler` sets `grad_scale` and `found_inf` instead of unscaling.

        A hook or a subclass's `step` may use the gradients, and expects them to be unscaled.
        """
        if (fused := self.defaults.get("fused")) is not None:
            return bool(fused)
        return unwrap(type(self).step) is FusedOptimizer.step and not may_have_hooks(self)

    def _defaults(self, arguments: Mapping[str, Any]) -> Group:
        """The checked settings. Tensors stay, since the caller or a scheduler may fill them."""
        lr, rule, _ = self._checked_group(arguments)
        defaults = {"lr": _checks.number("lr", lr, at_least=0), **rule.as_dict()}
        for key in defaults:
            given = arguments[key]
            if isinstance(given, torch.Tensor):
                defaults[key] = given
            elif isinstance(given, (tuple, list)) and any(map(torch.is_tensor, given)):
                defaults[key] = tuple(it.squeeze() if torch.is_tensor(it) else it for it in given)
        implementation = {key: arguments[key] for key in IMPLEMENTATION}
        return defaults | Storage(arguments).as_dict() | implementation

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            param_group.update(_storage(self.defaults | param_group).as_dict())
        super().add_param_group(param_group)

    def _checked_group(self, group: Mapping[str, Any]) -> GroupSettings:
        for key in _UNSUPPORTED:
            if group.get(key):
                raise ValueError(f"{key}=True is not supported; use torch.optim for that")
        keys = self._rule_type.SETTINGS
        try:
            rule = self._rule_type.of(*map(group.__getitem__, keys))
        except TypeError:  # PyTorch also takes a tensor of any shape, and 0 or 1 for a flag.
            given = [_plain(key, group[key], check) for key, check in keys.items()]
            rule = self._rule_type.of(*given)
        return GroupSettings(current_lr(group), rule, group)

    def _slots(self, settings: GroupSettings) -> Sequence[Slot]:
        return settings.rule.slots()

    def _slot_dtype(
        self, label: str, param: torch.Tensor, group: Group, slots: Sequence[Slot]
    ) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, _storage(group).slot_dtype(label, param.dtype, slots))
        return dtype

    def _counts_steps(self, param: torch.Tensor, group: Group) -> bool:
        return True

    def _formula_step(self, taken: float, is_new: bool) -> int:
        """The step number that the rule is given."""
        return int(taken) + 1

    def _step_members(self, gradient_of: GradientOf) -> None:
        try:
            super()._step_members(gradient_of)
        except BaseException:
            # `GradScaler` removes these only after a success, and its next step would use them.
            if vars(self).pop("found_inf", None) is not None:
                vars(self).pop("grad_scale", None)
            raise

    def _apply(self, members: Members, grads: list[Any], settings: list[GroupSettings]) -> StepInfo:
        found_inf, scale = vars(self).get("found_inf"), vars(self).get("grad_scale")
        if found_inf:
            return StepInfo(False, None)

        def coefficients(key: StepKey, dtype: Any) -> Coefficients:
            index, taken, is_new = key
            lr, rule, _ = settings[index]
            return rule.coefficients(lr, self._formula_step(taken, is_new), dtype)

        def rounding(key: StepKey) -> tuple[int, int]:
            index, taken, _ = key
            return _storage(settings[index].group).seed, int(taken) + 1

        unscale = 1.0 if scale is None else 1 / _checks.number("grad_scale", float(scale), above=0)
        counts = members.counts.read()
        keys: list[StepKey]
        if members.is_adopted and counts.count(counts[0]) == len(counts):
            # The usual case. Keys that are one object are far quicker to make and to compare.
            of_group = [(index, counts[0], False) for index in range(len(settings))]
            keys = list(map(of_group.__getitem__, members.group_indices))
        else:
            keys = list(zip(members.group_indices, counts, members.is_new, strict=True))
        info = members.tensors.step(
            grads,
            self._guard,
            keys,
            coefficients,
            rounding=rounding,
            grad_scale=unscale,
            gather=members.shards.gather if members.shards else in_one_process,
        )
        if info.applied:
            members.counts.advance(counts, list(map(is_not, grads, repeat(None))))
        return info

    def _loaded_groups(self, saved: SavedFields) -> list[Group]:
        """Storage and implementation stay as they are here, unless a saved group has its own."""
        groups = super()._loaded_groups(saved)
        added = ADDED_LATER.get(self._rule_type.KIND, {}).get("settings", {})
        for index in range(self._FIRST_GROUP, len(groups)):
            own = self.param_groups[index]
            kept = {key: own[key] for key in (*Storage.DEFAULTS, *IMPLEMENTATION) if key in own}
            groups[index] = self._IMPLIED | added | kept | groups[index] | _UNSUPPORTED
            groups[index] |= _storage(groups[index]).as_dict()
        return groups

    def _loaded_states(self, saved: SavedFields, groups: list[Group]) -> States:
        states = super()._loaded_states(saved, groups)
        for group, labels in zip(self.param_groups, labels_of(self.param_groups), strict=True):
            for param, label in zip(group["params"], labels, strict=True):
                if self._NEEDS_SAVED_STEP and states.get(param) and "step" not in states[param]:
                    raise ValueError(f"the loaded state of {label} has no step count")
        return states


def _storage(group: Mapping[str, Any]) -> Storage:
    return Storage({**Storage.DEFAULTS, **group})


def _plain(name: str, setting: Any, check: Check) -> Any:
    """A setting as the rule takes it, with each tensor in it read as a number."""
    if check is FLAG and type(setting) is int:
        return bool(setting)
    if isinstance(setting, (tuple, list)):
        return tuple(_plain(name, part, check) for part in setting)
    return as_number(name, setting)
