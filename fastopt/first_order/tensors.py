"""Stepping many tensors at once: the mechanism under every optimizer class, PyTorch's included."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from fastopt import _checks
from fastopt._intake import Call, RepeatedInputs, Snapshot, conforms, is_tensor, mark_changed, pick
from fastopt.first_order.clipping import clip_factor, fetch, joint_norm
from fastopt.first_order.settings import FLAG, POSITIVE, CheckedSettings, optional
from fastopt_kernels.arrays import Array, is_dense
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients
from fastopt_kernels.interface.norms import NORMS
from fastopt_kernels.table import Column

CoefficientsFor: TypeAlias = Callable[[Any, np.dtype[Any]], Coefficients]


class StepInfo(NamedTuple):
    """What an optimizer's step did.

    Attributes:
        applied: False if the step changed nothing: a gradient was not finite, or all were None.
        grad_norm: The gradients' global norm before clipping, or None if it was not needed.
    """

    applied: bool
    grad_norm: float | None


class Guard(CheckedSettings):
    """What to do about a large or non-finite gradient."""

    SETTINGS: ClassVar = {
        "max_grad_norm": optional(partial(POSITIVE, finite=False)),
        "skip_nonfinite": FLAG,
    }

    def admits(self, norm: float) -> bool:
        """Whether a step may go ahead. A norm that is not finite is skipped, or else an error."""
        if not (math.isfinite(norm) or self.skip_nonfinite):
            raise _checks.NonFiniteError(
                f"the gradients' norm is {norm}; it must be finite. Nothing was changed. "
                "Pass skip_nonfinite=True to skip such steps."
            )
        return math.isfinite(norm)


class Slot(NamedTuple):
    """An array that an optimizer keeps beside each parameter."""

    key: str  # In saved state.
    start: float = 0.0
    sums_squares: bool = False  # If so, a negative value is one that outgrew the dtype.


class Entry(NamedTuple):
    """A parameter and its slots, as the caller's own objects."""

    param: Any
    slots: Mapping[str, Any]  # By key, in the formula's order.
    label: str  # What to call the parameter in errors.
    grad_label: str


class _Batch(NamedTuple):
    """Tensors of one dtype with the same slots. If `dense`, one kernel call steps them all."""

    dense: bool
    indices: list[int]
    params: Column
    slots: dict[str, Column]

    def take(self, positions: list[int]) -> _Batch:
        slots = {key: column.take(positions) for key, column in self.slots.items()}
        return _Batch(self.dense, pick(self.indices, positions), self.params.take(positions), slots)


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
        self._torch_params = {i: e.param for i, e in enumerate(entries) if is_tensor(e.param)}
        self.params: list[Array] = []
        slots: list[dict[str, Array]] = []
        alike: dict[tuple[object, bool, tuple[str, ...]], list[int]] = {}
        with self.call() as call:
            for index, entry in enumerate(entries):
                param = call.written(entry.label, entry.param)
                views = {
                    key: call.written(f"the {key} of {entry.label}", slot, param)
                    for key, slot in entry.slots.items()
                }
                self.params.append(param)
                slots.append(views)
                dense = is_dense(param) and all(conforms(view, param) for view in views.values())
                alike.setdefault((param.dtype, dense, tuple(views)), []).append(index)
            self._inputs = RepeatedInputs([e.grad_label for e in entries], call.footprint())
            call.nothing_written()
        self.snapshot = Snapshot([entry.param for entry in entries], exposed_slots)
        self._batches = []
        for (_, dense, keys), indices in alike.items():
            columns = {key: Column.of([slots[i][key] for i in indices]) for key in keys}
            params = Column.of(pick(self.params, indices))
            self._batches.append(_Batch(dense, indices, params, columns))

    def step(
        self, grads: list[Any], guard: Guard, keys: Sequence[Hashable], rule: CoefficientsFor
    ) -> StepInfo:
        """Read the gradients, clip or skip as the guard says, and `PendingStep.apply` the rule."""
        guarded = guard.max_grad_norm is not None or guard.skip_nonfinite
        norm, grad_scale = None, 1.0
        with self.call() as call:
            pending = self.read(call, grads, measured=guarded)
            if guarded:
                norm = pending.norm()
                if not guard.admits(norm):
                    return StepInfo(False, norm)
                grad_scale = clip_factor(norm, guard.max_grad_norm or math.inf)
            pending.apply(keys, rule, grad_scale)
        return StepInfo(True, norm)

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
        moving = [param for i, param in self._torch_params.items() if grads[i] is not None]
        grads = list(grads)
        for index in zeros:
            grads[index] = call.xp.zeros_like(self.params[index])
        work = []
        for batch in self._batches:
            given = pick(grads, batch.indices)
            if any(map(operator.is_, given, repeat(None))):
                batch = batch.take([i for i, grad in enumerate(given) if grad is not None])
                given = pick(grads, batch.indices)
            if not given:
                continue
            checked, strided = self._inputs.read(
                call, given, batch.indices, batch.params, dense=batch.dense, conform=measured
            )
            if strided:
                work.append((batch.take(strided)._replace(dense=False), checked.take(strided)))
                rest = sorted(set(range(len(given))).difference(strided))
                batch, checked = batch.take(rest), checked.take(rest)
            if batch.indices:
                work.append((batch, checked))
        return PendingStep(call, work, moving)


class PendingStep(NamedTuple):
    """One step's gradients, checked, beside the tensors that they will move."""

    call: Call
    work: list[tuple[_Batch, Column]]
    torch_params: list[Any]  # Autograd is told of these. Slots are in no graph.

    def norm(self) -> float:
        kernels = NORMS.on(self.call.backend)
        return joint_norm(fetch(self.call, [kernels.global_norm(grads) for _, grads in self.work]))

    def measure(self, average: str) -> tuple[float, float, float, float]:
        """`Norms.measure` over all batches, where `average` is the key of b's slot."""
        kernels, results = NORMS.on(self.call.backend), []
        for batch, grads in self.work:
            averages: Sequence[Array] = batch.slots[average]
            if not batch.dense:
                averages = list(map(self.call.conformed, averages, batch.params))
            results.append(kernels.measure(grads, averages))
        norms, products, squares, nonzeros = zip(*fetch(self.call, results), strict=True)
        return joint_norm(norms), sum(products), sum(squares), sum(nonzeros)

    def apply(self, keys: Sequence[Hashable], rule: CoefficientsFor, grad_scale: float) -> None:
        """Step each tensor i that has a gradient, by the coefficients `rule(keys[i], dtype)`."""
        prepared = []  # Coefficients can be refused, so all are made before anything is written.
        for batch, grads in self.work:
            distinct, choices = _distinct(pick(keys, batch.indices))
            coefficients = [rule(key, batch.params[0].dtype) for key in distinct]
            prepared.append((batch, grads, coefficients, choices))
        if self.torch_params:
            mark_changed(self.torch_params)
        kernels = FIRST_ORDER.on(self.call.backend)
        for batch, grads, coefficients, choices in prepared:
            written = [batch.params, *batch.slots.values()]
            if batch.dense:
                kernels.step_many(coefficients, choices, grads, written, grad_scale)
            else:
                for choice, grad, *arrays in zip(choices, grads, *written, strict=True):
                    kernels.step_strided(coefficients[choice], grad, arrays, grad_scale)


def _distinct(keys: list[Hashable]) -> tuple[list[Hashable], list[int]]:
    """The distinct keys, and the position among them of each key."""
    if keys.count(keys[0]) == len(keys):  # The usual case, and quicker than hashing.
        return keys[:1], [0] * len(keys)
    positions = {key: position for position, key in enumerate(dict.fromkeys(keys))}
    return list(positions), [positions[key] for key in keys]
