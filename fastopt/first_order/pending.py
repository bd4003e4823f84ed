"""A step whose gradients have been checked, and which can now be measured, tried or applied."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fastopt._intake import Call, mark_changed, pick
from fastopt.first_order.clipping import fetch, joint_norm
from fastopt.first_order.guard import Indices
from fastopt_kernels.arrays import Array
from fastopt_kernels.dtypes import DType, arithmetic_dtype
from fastopt_kernels.generic.rounding import widened
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients
from fastopt_kernels.interface.norms import NORMS
from fastopt_kernels.noise import step_key, tensor_keys
from fastopt_kernels.table import Column

CoefficientsFor: TypeAlias = Callable[[Any, DType], Coefficients]
"""A tensor's coefficients, from its key and the dtype of its arithmetic."""

RoundingFor: TypeAlias = Callable[[Any], tuple[int, int]]
"""A 16-bit tensor's seed and its step number, counted from 1, from its key."""


class Batch(NamedTuple):
    """Tensors with the same slots and dtypes. If `dense`, one kernel call steps them all."""

    dense: bool
    rounds: bool
    indices: list[int]  # Among the optimizer's tensors.
    params: Column
    slots: dict[str, Column]

    def take(self, positions: list[int], dense: bool) -> Batch:
        if dense == self.dense and len(positions) == len(self.indices):
            return self
        slots = {key: column.take(positions) for key, column in self.slots.items()}
        indices = pick(self.indices, positions)
        return Batch(dense, self.rounds, indices, self.params.take(positions), slots)


class _Prepared(NamedTuple):
    """A batch's step, with nothing left to check."""

    batch: Batch
    grads: Column
    coefficients: list[Coefficients]
    choices: Array  # Each tensor's position in `coefficients`.
    noise_keys: Array | None


class PendingStep(NamedTuple):
    """One step's gradients, beside the tensors that they will move.

    Each tensor has a key, such as its step count. Those with equal keys share coefficients.
    """

    call: Call
    work: list[tuple[Batch, Column]]
    torch_params: list[Any]  # Autograd is told of these. Slots are in no graph.
    numbers: list[int]  # Each tensor's `Entry.number`.

    def work_of(self, indices: Indices) -> list[tuple[Batch, Column]]:
        if indices is None:
            return self.work
        wanted = set(indices)
        return [
            (batch.take(positions, batch.dense), grads.take(positions))
            for batch, grads in self.work
            if (positions := [i for i, index in enumerate(batch.indices) if index in wanted])
        ]

    def norm(self, indices: Indices) -> float:
        kernels = NORMS.on(self.call.backend)
        norms = [kernels.global_norm(grads) for _, grads in self.work_of(indices)]
        return joint_norm(fetch(self.call, norms))

    def overflows(
        self, keys: list[Any], rule: CoefficientsFor, grad_scale: float, indices: Indices
    ) -> bool:
        """Whether the step would make a finite value infinite or NaN. It is tried on copies."""
        kernels, is_finite = FIRST_ORDER.on("generic"), self.call.xp.isfinite
        for batch, grads in self.work_of(indices):
            columns = batch.params, *batch.slots.values()
            for index, grad, *written in zip(batch.indices, grads, *columns, strict=True):
                before = list(map(widened, written))
                after = [array.copy() for array in before]
                kernels.step_strided(rule(keys[index], before[0].dtype), grad, after, grad_scale)
                for old, new in zip(before, after, strict=True):
                    if (is_finite(old) & ~is_finite(new)).any():
                        return True
        return False

    def prepare(
        self, keys: list[Any], rule: CoefficientsFor, rounding: RoundingFor | None
    ) -> list[_Prepared]:
        """The part of `apply` that can be refused. It writes nothing."""
        prepared = []
        for batch, grads in self.work:
            distinct, choices = _distinct(pick(keys, batch.indices))
            coefficients = [rule(key, arithmetic_dtype(batch.params.dtype)) for key in distinct]
            noise_keys = None
            if batch.rounds:
                assert rounding, "a method that cannot round calls `Tensors.refuse_16_bit` first"
                step_keys = [step_key(*rounding(key)) for key in distinct]
                noise_keys = tensor_keys(step_keys, choices, pick(self.numbers, batch.indices))
            prepared.append(_Prepared(batch, grads, coefficients, choices, noise_keys))
        return prepared

    def apply(
        self,
        keys: list[Any],
        rule: CoefficientsFor,
        grad_scale: float,
        rounding: RoundingFor | None = None,
    ) -> None:
        """Step each tensor that has a gradient."""
        prepared = self.prepare(keys, rule, rounding)
        if self.torch_params:
            mark_changed(self.torch_params)
        kernels = FIRST_ORDER.on(self.call.backend)
        for batch, grads, coefficients, choices, noise_keys in prepared:
            written = [batch.params, *batch.slots.values()]
            if batch.dense:
                kernels.step_many(coefficients, choices, grads, written, grad_scale, noise_keys)
                continue
            each_key = [0] * len(grads) if noise_keys is None else noise_keys.tolist()
            each = zip(choices.tolist(), each_key, grads, *written, strict=True)
            for choice, noise_key, grad, *arrays in each:
                kernels.step_strided(coefficients[choice], grad, arrays, grad_scale, noise_key)


def _distinct(keys: list[Any]) -> tuple[list[Any], Array]:
    """The distinct keys, and the position among them of each key."""
    if keys.count(keys[0]) == len(keys):  # The usual case, and quicker than hashing.
        return keys[:1], np.zeros(len(keys), np.int64)
    positions = {key: position for position, key in enumerate(dict.fromkeys(keys))}
    return list(positions), np.array([positions[key] for key in keys], np.int64)
