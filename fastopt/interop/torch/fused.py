"""What ties fastopt's many-tensor step to `torch.optim.Optimizer`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any, ClassVar

import torch

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._state.fields import SavedFields
from fastopt._torch_threads import on_torch_threads
from fastopt.first_order.guard import Guard, StepInfo
from fastopt.first_order.storage import Slot
from fastopt.interop.torch.base import CheckedOptimizer
from fastopt.interop.torch.groups import Group, State, States, current_lr, labels_of
from fastopt.interop.torch.members import Member, Members
from fastopt.interop.torch.saved import checked_copy, copy_like, portable
from fastopt.interop.torch.step_counts import new_count

GradientOf = Callable[[torch.Tensor], torch.Tensor | None]
_OWN_GRADIENT = attrgetter("grad")


class FusedOptimizer(CheckedOptimizer):
    """Keeps all its state in `state` and `param_groups`, and checked views of it between steps.

    Attributes:
        last_step: The `StepInfo` of the latest step, since `step` returns the closure's loss.
    """

    _PICKLED: ClassVar[tuple[str, ...]] = ("_guard",)
    _FIRST_GROUP: ClassVar = 0  # Those before it are a subclass's own to save and load.
    _STATE_FROM_THE_START: ClassVar = False
    _STEPS_WITHOUT_GRADIENT: ClassVar = False  # Whether a parameter with state always takes part.
    _guard: Guard
    _members: Members | None = None
    last_step: StepInfo | None = None

    def add_param_group(self, param_group: Group) -> None:
        if not isinstance(param_group, dict):
            raise TypeError(f"param_group must be a dict, got {type(param_group).__name__}")
        if shared := [name for name in Guard.SETTINGS if name in param_group]:
            raise ValueError(f"{shared[0]} covers all groups; pass it to the optimizer")
        group = {**self.defaults, **param_group}
        slots = self._slots(self._checked_group(group))
        _checks.number("lr", current_lr(group), at_least=0)
        super().add_param_group(param_group)
        if self._STATE_FROM_THE_START:
            labels = labels_of(self.param_groups)[-1]
            for param, label in zip(param_group["params"], labels, strict=True):
                if param.is_floating_point() and not torch.nn.parameter.is_lazy(param):
                    self.state[param].update(self._new_entries(label, param, param_group, slots))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every parameter that has a gradient, and return what the closure returns, if any."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_members(_OWN_GRADIENT)
        return loss

    # What a subclass says about its rule.

    def _checked_group(self, group: Mapping[str, Any]) -> Any:
        """A group's settings, which a scheduler may have changed, or a refusal."""
        raise NotImplementedError

    def _stepped_groups(self) -> list[Group]:
        """One for each of `param_groups`, with the settings by which the rule steps it."""
        return self.param_groups

    def _slots(self, settings: Any) -> Sequence[Slot]:
        """What a group with these settings keeps beside each parameter."""
        raise NotImplementedError

    def _slot_dtype(
        self, label: str, param: torch.Tensor, group: Group, slots: Sequence[Slot]
    ) -> torch.dtype:
        return param.dtype

    def _counts_steps(self, param: torch.Tensor, group: Group) -> bool:
        """Whether this parameter's state has a "step"."""
        return False

    def _apply(self, members: Members, grads: list[Any], settings: list[Any]) -> StepInfo:
        """Step the members, whose gradients are local and may be None."""
        raise NotImplementedError

    # The step.

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Tracing would reach into Numba.
    def _step_members(self, gradient_of: GradientOf) -> None:
        with self._lock, uninterrupted(), on_torch_threads():
            groups = self._stepped_groups()
            settings = list(map(self._checked_group, groups))
            members = self._current_members(groups, list(map(self._slots, settings)), gradient_of)
            grads = list(map(gradient_of, members.params)) if members else []
            info = StepInfo(False, None)
            if members and any(grad is not None for grad in grads):
                if members.shards:
                    grads = members.shards.local_gradients(grads)
                info = self._apply(members, grads, settings)
                if info.applied and not members.is_adopted:
                    members.adopt(groups, self.state)
                    self._members = members
            self.last_step = info

    def _current_members(
        self, groups: list[Group], slots: list[Sequence[Slot]], gradient_of: GradientOf
    ) -> Members | None:
        """Those of the last step if they will serve. None if no parameter takes part."""
        staying = set()  # So that gradients that come and go do not cause checks at every step.
        if self._members and self._members.hold(groups, slots, self.state):
            if all(gradient_of(param) is None for param in self._members.outsiders):
                return self._members
            staying = set(self._members.params)
        self._members, chosen = None, []
        labels, number = labels_of(self.param_groups), 0
        for index, group in enumerate(groups):
            for param, label in zip(group["params"], labels[index], strict=True):
                state = self.state.get(param, {})
                stays = param in staying or (state and self._STEPS_WITHOUT_GRADIENT)
                if stays or gradient_of(param) is not None:
                    new = self._new_entries(label, param, group, slots[index])
                    chosen.append(Member(param, label, number, index, state | new, frozenset(new)))
                number += 1
        return Members(chosen, groups, slots) if chosen else None

    def _new_entries(
        self, label: str, param: torch.Tensor, group: Group, slots: Sequence[Slot]
    ) -> State:
        """What a parameter's state lacks for a step."""
        state, new = self.state.get(param, {}), {}
        is_counted = "step" in state or self._counts_steps(param, group)
        if is_counted and not isinstance(state.get("step"), torch.Tensor):
            new["step"] = new_count(label, state.get("step", 0))
        dtype = self._slot_dtype(label, param, group, slots)
        is_unused = self._STATE_FROM_THE_START and not state.get("step")
        for slot in slots:
            if (kept := state.get(slot.key)) is None:
                new[slot.key] = torch.zeros_like(param, dtype=dtype).add_(slot.start)
            elif is_unused and _form(kept, kept.dtype) != _form(param, dtype):
                new[slot.key] = copy_like(param, kept, dtype)  # The model was moved or cast since.
            elif slot.cancels and kept.itemsize == 2:
                new[slot.key] = copy_like(param, kept, dtype)  # The group's rule has changed since.
        return new

    # Saving and loading.

    def _finish_saved(self, saved: dict[str, Any]) -> None:
        for group in saved["param_groups"][self._FIRST_GROUP :]:
            slots = self._slots(self._checked_group(group))
            for index in saved["state"].keys() & group["params"]:
                saved["state"][index] = portable(saved["state"][index], slots)

    def _loaded_states(self, saved: SavedFields, groups: list[Group]) -> States:
        """Entries that belong to no parameter pass as they are."""
        entries, states = dict(saved.section("state").entries), {}
        each = zip(groups, self.param_groups, labels_of(self.param_groups), strict=True)
        for group, own, labels in list(each)[self._FIRST_GROUP :]:
            try:
                slots = self._slots(self._checked_group(group))
            except KeyError as missing:
                raise ValueError(
                    f"the loaded parameter groups have no {missing}, so they are not those of "
                    f"{type(self).__name__}"
                ) from None
            for key, param, label in zip(group["params"], own["params"], labels, strict=True):
                if state := entries.pop(key, None):
                    dtype = self._slot_dtype(label, param, group, slots)
                    states[param] = checked_copy(label, param, state, slots, dtype)
        return entries | states

    def _adopt(self, states: States) -> None:
        super()._adopt(states)
        self._members = None


def _form(tensor: torch.Tensor, dtype: torch.dtype) -> tuple[object, ...]:
    return dtype, tensor.device, tensor.is_contiguous()
