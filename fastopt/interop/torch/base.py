"""What ties fastopt's many-tensor step to `torch.optim.Optimizer`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.optim.optimizer import ParamsT

from fastopt import _checks
from fastopt._atomic import StepLock, uninterrupted
from fastopt._state.fields import SavedFields
from fastopt.first_order.tensors import Entry, Guard, Slot, StepInfo, Tensors

Group = dict[str, Any]
States = dict[torch.Tensor, dict[str, Any]]


class Members(NamedTuple):
    """The parameters that have a gradient or a state, as parallel lists."""

    params: list[torch.Tensor]
    grads: list[torch.Tensor | None]
    states: list[dict[str, Any]]
    group_indices: list[int]
    slots: list[torch.Tensor]  # All the tensors in their states that a step writes.
    unsaved_states: States  # New ones, kept only if the step applies.


class FusedOptimizer(torch.optim.Optimizer):
    """Keeps its state in PyTorch's usual places, and checked views of it between steps.

    Attributes:
        last_step: The `StepInfo` of the latest step, since `step` returns the closure's loss.
    """

    _guard: Guard
    _counts_steps = False
    last_step: StepInfo | None = None
    _tensors: Tensors | None = None

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._lock = StepLock()
        super().__init__(params, defaults)

    def _checked_group(self, group: Mapping[str, Any]) -> Any:
        """A group's settings, which a scheduler may have changed, or a refusal."""
        raise NotImplementedError

    def _slots(self, settings: Any) -> Sequence[Slot]:
        """What a group with these settings keeps beside each parameter."""
        raise NotImplementedError

    def _apply(self, tensors: Tensors, members: Members, settings: list[Any]) -> StepInfo:
        """Step the members, and count the step in their states if it was applied."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            if shared := [name for name in Guard.SETTINGS if name in param_group]:
                raise ValueError(f"{shared[0]} covers all groups; pass it to the optimizer")
            self._checked_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every parameter that has a gradient, and return what the closure returns, if any."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_members()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Tracing would reach into Numba.
    def _step_members(self) -> None:
        with self._lock, uninterrupted():
            settings = [self._checked_group(group) for group in self.param_groups]
            members = self._gather(settings)
            info = StepInfo(False, None)
            if any(grad is not None for grad in members.grads):
                written = members.params + members.slots
                if self._tensors is None or not self._tensors.snapshot.holds(written):
                    self._tensors = Tensors(self._entries(members, settings), members.slots)
                info = self._apply(self._tensors, members, settings)
            if info.applied:
                self.state.update(members.unsaved_states)
            self.last_step = info

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a state dict: ours, our PyTorch namesake's, or one from `load_state`.

        Unlike PyTorch's own, it checks settings and shapes before it changes anything.
        """
        saved = SavedFields(state_dict, name="state_dict")
        states = {
            key: {name: _as_tensor(value) for name, value in entries.items()}
            for key, entries in saved.section("state").entries.items()
        }
        with self._lock:
            super().load_state_dict(
                {**state_dict, "state": states, "param_groups": saved["param_groups"]}
            )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_guard": self._guard, "_lock": self._lock}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Check and copy the state that `load_state_dict`, or unpickling, is about to install."""
        for group_index, group in enumerate(state["param_groups"]):
            slots = self._slots(self._checked_loaded_group(group))
            for position, param in enumerate(group["params"]):
                if entries := state["state"].get(param):
                    label = _label(group, group_index, position)
                    if self._counts_steps and "step" not in entries:
                        raise ValueError(f"the loaded state of {label} has no step count")
                    state["state"][param] = _checked_copy(label, param, entries, slots)
        super().__setstate__(state)
        self._tensors = None

    def _checked_loaded_group(self, group: Group) -> Any:
        try:
            return self._checked_group(group)
        except KeyError as missing:
            raise ValueError(
                f"the loaded parameter groups have no {missing}, so they are not those of "
                f"{type(self).__name__}"
            ) from None

    def _gather(self, settings: list[Any]) -> Members:
        members = Members([], [], [], [], [], {})
        for index, group in enumerate(self.param_groups):
            slots, params = self._slots(settings[index]), group["params"]
            states: list[Any] = list(map(self.state.get, params))
            kept = _slot_tensors(states, slots)
            if kept is None:
                params, states = _members_among(params, states, slots, members.unsaved_states)
                kept = _slot_tensors(states, slots)
            members.slots.extend(kept or ())
            members.params.extend(params)
            members.grads.extend([param.grad for param in params])
            members.states.extend(states)
            members.group_indices.extend([index] * len(params))
        return members

    def _entries(self, members: Members, settings: list[Any]) -> list[Entry]:
        labels = {
            param: _label(group, group_index, position)
            for group_index, group in enumerate(self.param_groups)
            for position, param in enumerate(group["params"])
        }
        return [
            Entry(
                param,
                {slot.key: state[slot.key] for slot in self._slots(settings[index])},
                labels[param],
                f"the gradient of {labels[param]}",
            )
            for param, state, index in zip(
                members.params, members.states, members.group_indices, strict=True
            )
        ]


def outgrown_key(slot_key: str, like: torch.Tensor) -> str:
    """Where a state dict keeps sums in our own form, whose scale depends on the dtype."""
    return f"{slot_key}_outgrown_float{8 * like.itemsize}"


def _members_among(
    params: list[torch.Tensor], states: list[Any], slots: Sequence[Slot], unsaved: States
) -> tuple[list[torch.Tensor], list[dict[str, Any]]]:
    """Those with all their slots, and those with a gradient, which are given what they lack."""
    keys, members, their_states = {slot.key for slot in slots}, [], []
    for param, state in zip(params, states, strict=True):
        if state is None or not state.keys() >= keys:
            if param.grad is None:
                continue
            fresh = {slot.key: torch.zeros_like(param).add_(slot.start) for slot in slots}
            state = unsaved[param] = fresh | (state or {})
        members.append(param)
        their_states.append(state)
    return members, their_states


def _slot_tensors(states: list[Any], slots: Sequence[Slot]) -> list[torch.Tensor] | None:
    """None if a parameter has no state, or lacks a slot."""
    try:
        return None if None in states else [state[s.key] for s in slots for state in states]
    except KeyError:
        return None


def _label(group: Group, group_index: int, position: int) -> str:
    if "param_names" in group:
        return f"parameter {group['param_names'][position]!r}"
    return f"parameter {position} of group {group_index}"


def _as_tensor(value: object) -> object:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def _checked_copy(
    label: str, param: torch.Tensor, entries: Mapping[str, Any], slots: Sequence[Slot]
) -> dict[str, Any]:
    """One parameter's loaded state, in memory of its own, laid out as the parameter is."""
    state = {name: value for name, value in entries.items() if value is not None}
    if "step" in state:
        step = _checks.number(f"the step of {label}", state["step"], at_least=0)
        state["step"] = int(step)
    if not state:
        return state
    for name in (slot.key for slot in slots):
        value = state.get(name)
        if not isinstance(value, torch.Tensor) or value.shape != param.shape:
            found = (
                f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
            )
            raise ValueError(
                f"the loaded {name} of {label} must have shape {tuple(param.shape)}; got {found}"
            )
        if (outgrown := state.pop(outgrown_key(name, param), None)) is not None:
            value = outgrown.where(value.isinf(), value)
        state[name] = torch.empty_like(param.detach()).copy_(value.detach())
    return state
