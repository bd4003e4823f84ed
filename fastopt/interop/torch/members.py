"""The parameters that an optimizer steps: checked once, and watched for changes at every step."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from operator import is_, itemgetter
from typing import NamedTuple

import torch

from fastopt.first_order.storage import Slot
from fastopt.first_order.tensors import Entry, Tensors
from fastopt.interop.torch.devices import TensorsOnDevices
from fastopt.interop.torch.groups import Group, State, States
from fastopt.interop.torch.shards import Shards, is_distributed, local_parts
from fastopt.interop.torch.step_counts import StepCounts, new_count

_PARAMS, _STEP = itemgetter("params"), itemgetter("step")


class Member(NamedTuple):
    param: torch.Tensor
    label: str
    number: int  # Its position among all the optimizer's parameters.
    group_index: int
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

        self._follow([member.state for member in members])
        entries = list(map(self._entry, members))
        is_spread = len({entry.param.device for entry in entries}) > 1
        kind = TensorsOnDevices if is_spread else Tensors
        self.tensors: Tensors | TensorsOnDevices = kind(entries, self._written()[len(members) :])
        # A rule that saves no count gets one that nobody else sees.
        self.counts = StepCounts(
            [m.state["step"] if "step" in m.state else new_count(m.label) for m in members]
        )
        self.is_adopted = False

    def adopt(self, groups: list[Group], states: States) -> None:
        """Hand the new entries over to the optimizer, now that a step has been applied."""
        for member in self._members:
            if member.new_keys:
                states[member.param].update(member.state)
        self._follow([states.get(param, {}) for param in self.params])
        self._objects = self._objects_in(groups, states)
        self.is_new, self.is_adopted = [False] * len(self.params), True

    def hold(self, groups: list[Group], slots: list[Sequence[Slot]], states: States) -> bool:
        """Whether the optimizer still has the same tensors, in the same places in memory."""
        try:
            objects = self._objects_in(groups, states)
            return (
                slots == self._slots
                and [len(group["params"]) for group in groups] == self._group_sizes
                and len(objects) == len(self._objects)
                and all(map(is_, objects, self._objects))
                and self.counts.are_in_place()
                and self.tensors.snapshot.holds(self._written())
            )
        except KeyError:  # An entry was deleted.
            return False

    def _follow(self, states: list[State]) -> None:
        """Note which of the members' states have a count, and which have each slot."""
        self._counted = [state for state in states if "step" in state]
        self._holders: dict[str, list[State]] = {}
        for state, group_index in zip(states, self.group_indices, strict=True):
            for slot in self._slots[group_index]:
                self._holders.setdefault(slot.key, []).append(state)

    def _objects_in(self, groups: list[Group], states: States) -> list[object]:
        """Comparing these by identity is far quicker than looking up each parameter's state."""
        params = chain.from_iterable(map(_PARAMS, groups))
        return [*params, *states, *states.values(), *map(_STEP, self._counted)]

    def _written(self) -> list[torch.Tensor]:
        """The parameters, and then the slots."""
        written = list(self.params)
        for key, states in self._holders.items():
            written += map(itemgetter(key), states)
        return local_parts(written) if self.shards else written

    def _entry(self, member: Member) -> Entry:
        keys = [slot.key for slot in self._slots[member.group_index]]
        param, *parts = local_parts([member.param, *map(member.state.get, keys)])
        slots = dict(zip(keys, parts, strict=True))
        return Entry(param, slots, member.label, f"the gradient of {member.label}", member.number)
