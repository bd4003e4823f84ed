"""The parameters that an optimizer steps: checked once, and watched for changes at every step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import chain
from operator import is_, itemgetter
from typing import Any, NamedTuple

import torch

from fastopt.first_order.tensors import Entry, Slot, Tensors
from fastopt.interop.torch.shards import Shards, is_distributed, local_parts
from fastopt.interop.torch.step_counts import StepCounts, new_count

Group = dict[str, Any]
State = dict[str, Any]
States = dict[torch.Tensor, State]


class Member(NamedTuple):
    param: torch.Tensor
    label: str
    number: int  # Its position among all the optimizer's parameters.
    group_index: int  # Among the groups that are stepped.
    state: State  # As it will be once the first step has been applied.
    new_keys: frozenset[str]  # Those of `state` that the optimizer does not hold yet.


class Members:
    """Valid for as long as `hold` says so.

    Args:
        members: At least one.
        groups: The parameter groups that they come from.
        slots: What each group keeps beside a parameter.

    Attributes:
        outsiders: The groups' other parameters, which had no gradient.
        is_new: For each member, whether this is the first step of one of its slots.
        shards: None unless a parameter is a `DTensor`.
    """

    def __init__(
        self, members: list[Member], groups: list[Group], slots: list[Sequence[Slot]]
    ) -> None:
        self._members, self._slots = members, slots
        self._group_sizes = [len(group["params"]) for group in groups]
        self.params = [member.param for member in members]
        self.group_indices = [member.group_index for member in members]
        self.is_new = [bool(member.new_keys - {"step"}) for member in members]
        inside = set(self.params)
        if len(inside) < len(members):
            twice = next(m for m in members if sum(p is m.param for p in self.params) > 1)
            raise ValueError(f"{twice.label} is listed twice; each parameter must be listed once")
        self.outsiders = [p for group in groups for p in group["params"] if p not in inside]
        self.shards = None
        if any(map(is_distributed, self.params)):
            self.shards = Shards(self.params, [member.label for member in members])

        self._holders = self._holders_among([member.state for member in members])
        self.tensors = Tensors(list(map(self._entry, members)), self._written()[len(members) :])
        # A rule that saves no count gets one that nobody else sees.
        self.counts = StepCounts([m.state.get("step", new_count(m.label)) for m in members])
        self.is_adopted = False

    def adopt(self, groups: list[Group], states: States) -> None:
        """Hand the new entries over to the optimizer, now that a step has been applied."""
        for member in self._members:
            if member.new_keys:
                states[member.param].update(member.state)
        self._holders = self._holders_among([states.get(param, {}) for param in self.params])
        self._containers = _containers(groups, states)
        self.is_new, self.is_adopted = [False] * len(self.params), True

    def hold(self, groups: list[Group], slots: list[Sequence[Slot]], states: States) -> bool:
        """Whether the optimizer still has the same tensors, in the same places in memory."""
        containers = _containers(groups, states)
        try:
            return (
                slots == self._slots
                and [len(group["params"]) for group in groups] == self._group_sizes
                and len(containers) == len(self._containers)
                and all(map(is_, containers, self._containers))
                and self.tensors.snapshot.holds(self._written())
            )
        except (KeyError, TypeError):  # An entry was deleted, or is no longer a tensor.
            return False

    def _holders_among(self, states: list[State]) -> list[tuple[Any, list[State]]]:
        """For each key that a step writes, a getter and the states that have it."""
        holders: dict[str, list[State]] = {}
        for state, group_index in zip(states, self.group_indices, strict=True):
            for key in ("step", *(slot.key for slot in self._slots[group_index])):
                if key in state:
                    holders.setdefault(key, []).append(state)
        return [(itemgetter(key), them) for key, them in holders.items()]

    def _written(self) -> list[torch.Tensor]:
        """The parameters, and then the tensors in their states."""
        written = list(self.params)
        for getter, states in self._holders:
            written += map(getter, states)
        return local_parts(written) if self.shards else written

    def _entry(self, member: Member) -> Entry:
        keys = [slot.key for slot in self._slots[member.group_index]]
        param, *parts = local_parts([member.param, *map(member.state.get, keys)])
        slots = dict(zip(keys, parts, strict=True))
        return Entry(param, slots, member.label, f"the gradient of {member.label}", member.number)


def labels_of(groups: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """What to call each parameter of each group in an error."""
    return [
        [f"parameter {name!r}" for name in group["param_names"]]
        if "param_names" in group and len(group["param_names"]) == len(group["params"])
        else [f"parameter {position} of group {index}" for position in range(len(group["params"]))]
        for index, group in enumerate(groups)
    ]


def _containers(groups: list[Group], states: States) -> list[object]:
    """Comparing these by identity is far quicker than looking up each parameter's state."""
    return [*chain.from_iterable(map(itemgetter("params"), groups)), *states, *states.values()]
