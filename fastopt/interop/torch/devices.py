"""Parameters on several devices, as in a model that is split over GPUs or partly offloaded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fastopt._intake import Snapshot, pick
from fastopt.first_order.clipping import joint_norm
from fastopt.first_order.guard import UNGUARDED_STEP, Gather, Guard, Indices, StepInfo
from fastopt.first_order.pending import CoefficientsFor, PendingStep, RoundingFor
from fastopt.first_order.tensors import Entry, Tensors

_UNGUARDED = Guard({"max_grad_norm": None, "skip_nonfinite": False})


class TensorsOnDevices:
    """One `Tensors` for each device, with the same arguments, `snapshot` and `step`."""

    def __init__(self, entries: list[Entry], exposed_slots: Sequence[Any]) -> None:
        indices_on: dict[object, list[int]] = {}
        for index, entry in enumerate(entries):
            indices_on.setdefault(entry.param.device, []).append(index)
        self._parts = [(some, Tensors(pick(entries, some))) for some in indices_on.values()]
        self.snapshot = Snapshot([entry.param for entry in entries], exposed_slots)

    def step(
        self,
        grads: list[Any],
        guard: Guard,
        keys: list[Any],
        rule: CoefficientsFor,
        *,
        rounding: RoundingFor,
        grad_scale: float,
        gather: Gather,
    ) -> StepInfo:
        """Whatever can refuse the step is tried on every device, before any is written to."""

        def ask_each(
            indices: Indices, question: Callable[[PendingStep, list[int], list[int]], float]
        ) -> list[float]:
            """The question gets a device's indices, and the positions among them of `indices`."""
            wanted, answers = set(range(len(grads)) if indices is None else indices), []
            for some, tensors in self._parts:
                with tensors.call() as call:
                    pending = tensors.read(call, pick(grads, some), measured=True)
                    positions = [i for i, index in enumerate(some) if index in wanted]
                    answers.append(question(pending, some, positions))
            return answers

        def norm_of(indices: Indices) -> float:
            return joint_norm(ask_each(indices, lambda pending, _, at: pending.norm(at)))

        def overflows(scale: float, indices: Indices) -> bool:
            def there(pending: PendingStep, some: list[int], at: list[int]) -> bool:
                return pending.overflows(pick(keys, some), rule, scale, at)

            return any(ask_each(indices, there))

        info = UNGUARDED_STEP
        if guard.needs_norm:
            info, grad_scale = guard.review(norm_of, overflows, grad_scale, gather)
        if not info.applied:
            return info
        for some, tensors in self._parts:
            with tensors.call() as call:
                pending = tensors.read(call, pick(grads, some), measured=False)
                pending.prepare(pick(keys, some), rule, rounding)
        for some, tensors in self._parts:
            given = pick(grads, some), _UNGUARDED, pick(keys, some), rule
            tensors.step(*given, rounding=rounding, grad_scale=grad_scale)
        return info
