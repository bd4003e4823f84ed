"""What ties fastopt's many-tensor step to `torch.optim.Optimizer`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from fastopt import _checks
from fastopt._state.fields import SavedFields
from fastopt.first_order.tensors import Guard, StepInfo, Tensors

Group = dict[str, Any]
States = dict[torch.Tensor, dict[str, Any]]


class Members(NamedTuple):
    """The parameters that have a gradient or a state, as parallel lists."""

    params: list[torch.Tensor]
    grads: list[torch.Tensor | None]
    states: list[dict[str, Any]]
    group_indices: list[int]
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
    _viewed: tuple[torch.Tensor, ...] = ()

    def _checked_group(self, group: Mapping[str, Any]) -> Any:
        """A group's settings, which a scheduler may have changed, or a refusal."""
        raise NotImplementedError

    def _moments(self, settings: Any) -> Mapping[str, float]:
        """The name and the starting value of each tensor that a group keeps beside a parameter."""
        raise NotImplementedError

    def _apply(self, tensors: Tensors, members: Members, settings: list[Any]) -> StepInfo:
        """Step the members, and count the step in their states if it was applied."""
        raise NotImplementedError

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            if shared := [name for name in Guard._fields if name in param_group]:
                raise ValueError(f"{shared[0]} covers all groups; pass it to the optimizer")
            self._checked_group({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Step every parameter that has a gradient, and return what the closure returns, if any."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self.last_step = self._step_members()
        return loss

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Tracing would reach into Numba.
    def _step_members(self) -> StepInfo:
        settings = [self._checked_group(group) for group in self.param_groups]
        members, viewed = self._gather(settings)
        if all(grad is None for grad in members.grads):
            return StepInfo(False, None)
        info = self._apply(self._view(members, viewed, settings), members, settings)
        if info.applied:
            self.state.update(members.unsaved_states)
        return info

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a state dict: ours, our PyTorch namesake's, or one from `load_state`.

        Unlike PyTorch's own, it checks settings and shapes before it changes anything.
        """
        saved = SavedFields(state_dict, name="state_dict")
        states = {
            key: {name: _as_tensor(value) for name, value in entries.items()}
            for key, entries in saved.section("state").entries.items()
        }
        super().load_state_dict(
            {**state_dict, "state": states, "param_groups": saved["param_groups"]}
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_guard": self._guard}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Check and copy the state that `load_state_dict`, or unpickling, is about to install."""
        for group_index, group in enumerate(state["param_groups"]):
            moments = self._moments(self._checked_loaded_group(group))
            for position, param in enumerate(group["params"]):
                if entries := state["state"].get(param):
                    label = _label(group, group_index, position)
                    if self._counts_steps and "step" not in entries:
                        raise ValueError(f"the loaded state of {label} has no step count")
                    state["state"][param] = _checked_copy(label, param, entries, moments)
        super().__setstate__(state)
        self._tensors, self._viewed = None, ()

    def _checked_loaded_group(self, group: Group) -> Any:
        try:
            return self._checked_group(group)
        except KeyError as missing:
            raise ValueError(
                f"the loaded parameter groups have no {missing}, so they are not those of "
                f"{type(self).__name__}"
            ) from None

    def _gather(self, settings: list[Any]) -> tuple[Members, list[torch.Tensor]]:
        """The members, and all the tensors that their step will write."""
        members = Members([], [], [], [], {})
        written: list[torch.Tensor] = []
        for index, group in enumerate(self.param_groups):
            moments = self._moments(settings[index])
            params, states = self._members_of(group, moments, members.unsaved_states)
            kept = [state[name] for name in moments for state in states]
            written += params + kept
            members.params.extend(params)
            members.grads.extend([param.grad for param in params])
            members.states.extend(states)
            members.group_indices.extend([index] * len(params))
        return members, written

    def _members_of(
        self, group: Group, moments: Mapping[str, float], unsaved: States
    ) -> tuple[list[torch.Tensor], list[dict[str, Any]]]:
        """Those with all their moments, and those with a gradient, which are given them."""
        params, states = [], []
        last_moment = [None, *moments][-1]  # A change of settings can add only that one.
        for param in group["params"]:
            state = self.state.get(param)
            if state is None or (last_moment and last_moment not in state):
                if param.grad is None:
                    continue
                fresh = {name: torch.full_like(param, start) for name, start in moments.items()}
                state = unsaved[param] = fresh | (state or {})
            params.append(param)
            states.append(state)
        return params, states

    def _view(self, members: Members, viewed: list[torch.Tensor], settings: list[Any]) -> Tensors:
        """The last step's views, unless a tensor has since been added, replaced or moved."""
        unchanged = len(viewed) == len(self._viewed) and all(
            map(operator.is_, viewed, self._viewed)
        )
        if self._tensors is not None and unchanged and not self._tensors.have_moved():
            return self._tensors
        labels = {
            param: _label(group, group_index, position)
            for group_index, group in enumerate(self.param_groups)
            for position, param in enumerate(group["params"])
        }
        tensors = [
            {labels[param]: param}
            | {f"the {name} of {labels[param]}": state[name] for name in self._moments(settings[i])}
            for param, state, i in zip(
                members.params, members.states, members.group_indices, strict=True
            )
        ]
        grad_names = [f"the gradient of {labels[param]}" for param in members.params]
        self._tensors, self._viewed = Tensors(tensors, grad_names), tuple(viewed)
        return self._tensors


def _label(group: Group, group_index: int, position: int) -> str:
    if "param_names" in group:
        return f"parameter {group['param_names'][position]!r}"
    return f"parameter {position} of group {group_index}"


def _as_tensor(value: object) -> object:
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def _checked_copy(
    label: str, param: torch.Tensor, entries: Mapping[str, Any], moments: Mapping[str, float]
) -> dict[str, Any]:
    """One parameter's loaded state, in memory of its own, laid out as the parameter is."""
    state = {name: value for name, value in entries.items() if value is not None}
    if "step" in state:
        step = _checks.number(f"the step of {label}", state["step"], at_least=0)
        state["step"] = int(step)
    if not state:
        return state
    for name in moments:
        value = state.get(name)
        if not isinstance(value, torch.Tensor) or value.shape != param.shape:
            found = (
                f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
            )
            raise ValueError(
                f"the loaded {name} of {label} must have shape {tuple(param.shape)}; got {found}"
            )
        state[name] = torch.empty_like(param.detach()).copy_(value.detach())
    return state
