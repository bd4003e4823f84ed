"""Parameters on several devices, as in a model that is split over GPUs or partly offloaded."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from fastopt._intake import Snapshot, pick
from fastopt.first_order.clipping import clip_factor, joint_norm
from fastopt.first_order.tensors import (
    CoefficientsFor,
    Entry,
    Guard,
    NormOfSome,
    RoundingFor,
    StepInfo,
    Tensors,
)

_UNGUARDED = Guard({"max_grad_norm": None, "skip_nonfinite": False})


class TensorsOnDevices:
    """One `Tensors` for each device, with the same arguments, `snapshot` and `step`."""

    def __init__(self, entries: Sequence[Entry], exposed_slots: Sequence[Any]) -> None:
        indices_on: dict[object, list[int]] = {}
        for index, entry in enumerate(entries):
            indices_on.setdefault(entry.param.device, []).append(index)
        self._parts = [(some, Tensors(pick(entries, some))) for some in indices_on.values()]
        self.snapshot = Snapshot([entry.param for entry in entries], exposed_slots)

    def step(
        self,
        grads: list[Any],
        guard: Guard,
        keys: Sequence[Hashable],
        rule: CoefficientsFor,
        *,
        rounding: RoundingFor,
        grad_scale: float,
        norm_of: Callable[[NormOfSome], float] | None,
    ) -> StepInfo:
        """Whatever can refuse the step is tried on every device, before any is written to."""

        def norm_of_some(indices: Iterable[int]) -> float:
            wanted, norms = set(indices), []
            for some, tensors in self._parts:
                with tensors.call() as call:
                    pending = tensors.read(call, pick(grads, some), measured=True)
                    norms.append(pending.norm(i for i, index in enumerate(some) if index in wanted))
            return joint_norm(norms)

        norm = None
        if guard.needs_norm:
            norm = norm_of(norm_of_some) if norm_of else norm_of_some(range(len(grads)))
            norm *= grad_scale
            if not guard.admits(norm):
                return StepInfo(False, norm)
            grad_scale *= clip_factor(norm, guard.max_grad_norm or math.inf)
        for some, tensors in self._parts:
            with tensors.call() as call:
                pending = tensors.read(call, pick(grads, some), measured=False)
                pending.prepare(pick(keys, some), rule, rounding)
        for some, tensors in self._parts:
            given = pick(grads, some), _UNGUARDED, pick(keys, some), rule
            tensors.step(*given, rounding=rounding, grad_scale=grad_scale)
        return StepInfo(True, norm)
