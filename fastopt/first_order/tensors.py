"""Stepping many tensors at once: the mechanism under every optimizer class, PyTorch's included."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastopt._intake import Call, RepeatedInputs, Snapshot, is_tensor, lies_like, pick
from fastopt.first_order.guard import UNGUARDED_STEP, Gather, Guard, StepInfo, in_one_process
from fastopt.first_order.pending import Batch, CoefficientsFor, PendingStep, RoundingFor
from fastopt.first_order.storage import any_16_bit, refuse_float16
from fastopt_kernels.arrays import Array, is_dense
from fastopt_kernels.dtypes import dtype_name
from fastopt_kernels.table import Column


class Entry(NamedTuple):
    """A parameter and its slots, as the caller's own objects."""

    param: Any
    slots: Mapping[str, Any]  # By key, in the formula's order.
    label: str  # What to call the parameter in errors.
    grad_label: str
    number: int  # Keys its rounding, so each has its own, which is the same at every step.


def share_dense_layout(param: Array, slots: Sequence[Array]) -> bool:
    """Whether the dense kernel can step these. Rounding counts elements in C order."""
    if not (is_dense(param) and all(lies_like(slot, param) for slot in slots)):
        return False
    return bool(param.flags.c_contiguous) or not any_16_bit([param, *slots])


class Tensors:
    """Parameters and their slots, checked once, and sorted into batches.

    Args:
        entries: The tensors.
        exposed_slots: Those of their slots that the caller can reach, and so may change.

    Attributes:
        call: Makes a `Call` on the parameters' device.
        params: The parameters as NumPy's or CuPy's arrays.
        snapshot: This object keeps addresses, so it is valid only while the snapshot holds.
    """

    def __init__(self, entries: Sequence[Entry], exposed_slots: Sequence[Any] = ()) -> None:
        self.call = partial(Call, **{entries[0].label: entries[0].param})
        self._torch_params = [(i, e.param) for i, e in enumerate(entries) if is_tensor(e.param)]
        self._numbers = [entry.number for entry in entries]
        self._labels = [entry.label for entry in entries]
        self.params: list[Array] = []
        slots: list[dict[str, Array]] = []
        alike: dict[tuple[bool, tuple[str, ...], tuple[object, ...]], list[int]] = {}
        with self.call() as call:
            for index, entry in enumerate(entries):
                param, views = call.written(entry.label, entry.param, narrow=True), {}
                for key, slot in entry.slots.items():
                    name = f"the {key} of {entry.label}"
                    views[key] = call.written(name, slot, param, narrow=True)
                    refuse_float16(name, views[key])
                self.params.append(param)
                slots.append(views)
                dense = share_dense_layout(param, list(views.values()))
                dtypes = tuple(array.dtype for array in (param, *views.values()))
                alike.setdefault((dense, tuple(views), dtypes), []).append(index)
            footprint, self._stream_owners = call.footprint(), call.stream_owners
            call.nothing_written()
        self.snapshot = Snapshot([entry.param for entry in entries], exposed_slots)
        self._batches: list[tuple[Batch, RepeatedInputs]] = []
        for (dense, keys, _), indices in alike.items():
            columns = {key: Column.of([slots[i][key] for i in indices]) for key in keys}
            params = Column.of(pick(self.params, indices))
            rounds = any_16_bit([column[0] for column in (params, *columns.values())])
            names = [entries[i].grad_label for i in indices]
            inputs = RepeatedInputs(names, params, footprint, dense=dense)
            self._batches.append((Batch(dense, rounds, indices, params, columns), inputs))

    def refuse_16_bit(self, method: str) -> None:
        """Raise if anything written is 16-bit, for a method that cannot round."""
        for batch, _ in self._batches:
            if batch.rounds:
                label, dtype = self._labels[batch.indices[0]], dtype_name(batch.params.dtype)
                raise TypeError(
                    f"{label} has dtype {dtype}; {method} needs it, and its moments, "
                    "in float32 or float64"
                )

    def step(
        self,
        grads: list[Any],
        guard: Guard,
        keys: list[Any],
        rule: CoefficientsFor,
        *,
        rounding: RoundingFor,
        grad_scale: float = 1.0,
        gather: Gather = in_one_process,
    ) -> StepInfo:
        """Read the gradients, clip or skip as the guard says, and `PendingStep.apply` the rule.

        The gradients count as multiplied by `grad_scale`, in their norm too.
        """
        info, guarded = UNGUARDED_STEP, guard.needs_norm
        with self.call() as call:
            pending = self.read(call, grads, measured=guarded)
            if guarded:
                overflows = partial(pending.overflows, keys, rule)
                info, grad_scale = guard.review(pending.norm, overflows, grad_scale, gather)
            if info.applied:
                pending.apply(keys, rule, grad_scale, rounding)
        return info

    def read(
        self, call: Call, grads: list[Any], *, measured: bool, zeros: Sequence[int] = ()
    ) -> PendingStep:
        """Check a gradient, or None, for each parameter.

        Args:
            call: From `self.call()`, and open until the step is done.
            grads: As the caller gave them.
            measured: Whether norms will be taken, which need the parameters' layout and dtype.
            zeros: The indices of parameters that get a gradient of zero in place of None.
        """
        call.join(self._stream_owners)
        moving = [param for i, param in self._torch_params if grads[i] is not None]
        if zeros:
            grads = list(grads)
            for index in zeros:
                grads[index] = call.xp.zeros_like(self.params[index])
        work = [
            (batch.take(group.positions, group.dense), group.arrays)
            for batch, inputs in self._batches
            for group in inputs.read(call, pick(grads, batch.indices), conform=measured)
        ]
        return PendingStep(call, work, moving, self._numbers)
