"""Stepping many tensors at once: the mechanism under every optimizer class, PyTorch's included."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

from fastopt import _checks
from fastopt._intake import Call, RepeatedInputs, Snapshot, is_tensor, lies_like, mark_changed, pick
from fastopt.first_order.clipping import clip_factor, fetch, joint_norm
from fastopt.first_order.settings import FLAG, POSITIVE, CheckedSettings, optional
from fastopt_kernels.arrays import Array, is_dense
from fastopt_kernels.dtypes import FLOAT16, arithmetic_dtype, dtype_name
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients
from fastopt_kernels.interface.norms import NORMS
from fastopt_kernels.noise import step_key, tensor_keys
from fastopt_kernels.table import Column

CoefficientsFor: TypeAlias = Callable[[Any, np.dtype[Any]], Coefficients]
RoundingFor: TypeAlias = Callable[[Any], tuple[int, int]]  # Gives the seed, and the step from 1.
NormOfSome: TypeAlias = Callable[[Iterable[int]], float]  # Of the gradients with these indices.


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

    @property
    def needs_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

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
    cancels: bool = False  # It enters a difference that 16 bits would leave all rounding.


class Entry(NamedTuple):
    """A parameter and its slots, as the caller's own objects."""

    param: Any
    slots: Mapping[str, Any]  # By key, in the formula's order.
    label: str  # What to call the parameter in errors.
    grad_label: str
    number: int = 0  # Keys its rounding, so each has its own, which is the same at every step.


class _Batch(NamedTuple):
    """Tensors with the same slots and dtypes. If `dense`, one kernel call steps them all."""

    dense: bool
    rounds: bool
    indices: list[int]
    params: Column
    slots: dict[str, Column]

    def take(self, positions: list[int], dense: bool) -> _Batch:
        if dense == self.dense and len(positions) == len(self.indices):
            return self
        slots = {key: column.take(positions) for key, column in self.slots.items()}
        indices = pick(self.indices, positions)
        return _Batch(dense, self.rounds, indices, self.params.take(positions), slots)


class _Prepared(NamedTuple):
    """A batch's step, with nothing left to check."""

    batch: _Batch
    grads: Column
    coefficients: list[Coefficients]
    choices: list[int]  # Each tensor's position in `coefficients`.
    noise_keys: Array | None


def share_dense_layout(param: Array, slots: Sequence[Array]) -> bool:
    """Whether the dense kernel can step these. Rounding counts elements in C order."""
    if not (is_dense(param) and all(lies_like(slot, param) for slot in slots)):
        return False
    return bool(param.flags.c_contiguous) or not any_16_bit([param, *slots])


def any_16_bit(arrays: Sequence[Array]) -> bool:
    return any(array.itemsize == 2 for array in arrays)


def refuse_float16(name: str, moments: Array) -> None:
    if moments.dtype == FLOAT16:
        raise TypeError(
            f"{name} has dtype float16, whose range is too small for it; "
            "it must be float32 or bfloat16"
        )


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
            self._inputs = RepeatedInputs([e.grad_label for e in entries], call.footprint())
            self._stream_owners = call.stream_owners
            call.nothing_written()
        self.snapshot = Snapshot([entry.param for entry in entries], exposed_slots)
        self._batches = []
        for (dense, keys, _), indices in alike.items():
            columns = {key: Column.of([slots[i][key] for i in indices]) for key in keys}
            params = Column.of(pick(self.params, indices))
            rounds = any_16_bit([column[0] for column in (params, *columns.values())])
            self._batches.append(_Batch(dense, rounds, indices, params, columns))

    def refuse_16_bit(self, method: str) -> None:
        """Raise if anything written is 16-bit, for a method that cannot round."""
        for batch in self._batches:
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
        keys: Sequence[Hashable],
        rule: CoefficientsFor,
        *,
        rounding: RoundingFor | None = None,
        grad_scale: float = 1.0,
        norm_of: Callable[[NormOfSome], float] | None = None,
    ) -> StepInfo:
        """Read the gradients, clip or skip as the guard says, and `PendingStep.apply` the rule.

        The gradients count as multiplied by `grad_scale`, in their norm too. `norm_of` gives
        the whole norm from `PendingStep.norm`, where these tensors are only one process's part.
        """
        guarded = guard.needs_norm
        norm = None
        with self.call() as call:
            pending = self.read(call, grads, measured=guarded)
            if guarded:
                norm = (norm_of(pending.norm) if norm_of else pending.norm()) * grad_scale
                if not guard.admits(norm):
                    return StepInfo(False, norm)
                grad_scale *= clip_factor(norm, guard.max_grad_norm or math.inf)
            pending.apply(keys, rule, grad_scale, rounding)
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
        call.join(self._stream_owners)
        moving, is_complete = list(self._torch_params.values()), not _has_none(grads)
        if not is_complete:
            moving = [param for i, param in self._torch_params.items() if grads[i] is not None]
        grads = list(grads)
        for index in zeros:
            grads[index] = call.xp.zeros_like(self.params[index])
        work = []
        for batch in self._batches:
            given = pick(grads, batch.indices)
            if not is_complete and _has_none(given):
                present = [i for i, grad in enumerate(given) if grad is not None]
                batch, given = batch.take(present, batch.dense), pick(given, present)
            if not given:
                continue
            for group in self._inputs.read(
                call, given, batch.indices, batch.params, dense=batch.dense, conform=measured
            ):
                work.append((batch.take(group.positions, group.dense), group.arrays))
        return PendingStep(call, work, moving, self._numbers)


class PendingStep(NamedTuple):
    """One step's gradients, checked, beside the tensors that they will move."""

    call: Call
    work: list[tuple[_Batch, Column]]
    torch_params: list[Any]  # Autograd is told of these. Slots are in no graph.
    numbers: list[int]  # Each entry's.

    def norm(self, indices: Iterable[int] | None = None) -> float:
        """The norm of all the gradients, or of those of the entries with these indices."""
        kernels = NORMS.on(self.call.backend)
        norms = [kernels.global_norm(grads) for _, grads in self._work_of(indices)]
        return joint_norm(fetch(self.call, norms))

    def measure(
        self, average: str, indices: Iterable[int] | None = None
    ) -> tuple[float, float, float, float]:
        """`Norms.measure` over the same, where `average` is the key of b's slot."""
        kernels, results = NORMS.on(self.call.backend), []
        for batch, grads in self._work_of(indices):
            averages: Sequence[Array] = batch.slots[average]
            if not batch.dense:
                averages = list(map(self.call.conformed, averages, batch.params))
            is_wide = grads.dtype.itemsize > 2
            wide = grads if is_wide else list(map(self.call.conformed, grads, batch.params))
            results.append(kernels.measure(wide, averages))
        measured = fetch(self.call, results) or [[0.0] * 4]
        norms, products, squares, nonzeros = zip(*measured, strict=True)
        return joint_norm(norms), sum(products), sum(squares), sum(nonzeros)

    def apply(
        self,
        keys: Sequence[Hashable],
        rule: CoefficientsFor,
        grad_scale: float,
        rounding: RoundingFor | None = None,
    ) -> None:
        """Step each tensor i that has a gradient, by the coefficients `rule(keys[i], dtype)`.

        The dtype is the arithmetic's. 16-bit tensors also need `rounding(keys[i])`.
        """
        prepared = self.prepare(keys, rule, rounding)
        if self.torch_params:
            mark_changed(self.torch_params)
        kernels = FIRST_ORDER.on(self.call.backend)
        for batch, grads, coefficients, choices, noise_keys in prepared:
            written = [batch.params, *batch.slots.values()]
            if batch.dense:
                kernels.step_many(coefficients, choices, grads, written, grad_scale, noise_keys)
                continue
            for i, (choice, grad, *arrays) in enumerate(zip(choices, grads, *written, strict=True)):
                noise_key = 0 if noise_keys is None else int(noise_keys[i])
                kernels.step_strided(coefficients[choice], grad, arrays, grad_scale, noise_key)

    def prepare(
        self, keys: Sequence[Hashable], rule: CoefficientsFor, rounding: RoundingFor | None
    ) -> list[_Prepared]:
        """The part of `apply` that can be refused. It writes nothing."""
        prepared = []
        for batch, grads in self.work:
            distinct, choices = _distinct(pick(keys, batch.indices))
            coefficients = [rule(key, arithmetic_dtype(batch.params.dtype)) for key in distinct]
            noise_keys = None
            if batch.rounds:
                if rounding is None:
                    raise TypeError("this optimizer needs float32 or float64 parameters")
                step_keys = [step_key(*rounding(key)) for key in distinct]
                noise_keys = tensor_keys(step_keys, choices, pick(self.numbers, batch.indices))
            prepared.append(_Prepared(batch, grads, coefficients, choices, noise_keys))
        return prepared

    def _work_of(self, indices: Iterable[int] | None) -> list[tuple[_Batch, Column]]:
        if indices is None:
            return self.work
        wanted = set(indices)
        return [
            (batch.take(positions, batch.dense), grads.take(positions))
            for batch, grads in self.work
            if (positions := [i for i, index in enumerate(batch.indices) if index in wanted])
        ]


def _has_none(values: list[Any]) -> bool:
    return any(map(operator.is_, values, repeat(None)))  # `in` would compare the arrays' elements.


def _distinct(keys: list[Hashable]) -> tuple[list[Hashable], list[int]]:
    """The distinct keys, and the position among them of each key."""
    if keys.count(keys[0]) == len(keys):  # The usual case, and quicker than hashing.
        return keys[:1], [0] * len(keys)
    positions = {key: position for position, key in enumerate(dict.fromkeys(keys))}
    return list(positions), [positions[key] for key in keys]
