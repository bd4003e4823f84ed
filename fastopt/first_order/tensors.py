"""Stepping many tensors at once: the mechanism under every optimizer class, PyTorch's included."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import repeat
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from fastopt import _checks
from fastopt._intake import Call, RepeatedInputs, is_tensor, mark_changed
from fastopt.first_order.clipping import clip_factor, fetch, joint_norm
from fastopt.first_order.settings import FLAG, POSITIVE, CheckedSettings, optional
from fastopt_kernels.arrays import Array, is_aligned, is_dense, same_layout
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients
from fastopt_kernels.interface.norms import NORMS
from fastopt_kernels.table import Column

Key = TypeVar("Key", bound=Hashable)


class StepInfo(NamedTuple):
    """What an optimizer's step did.

    Attributes:
        applied: False if the step changed nothing: a gradient was not finite, or all were None.
        grad_norm: The gradients' global norm before clipping, or None if it was not needed.
    """

    applied: bool
    grad_norm: float | None


class Entry(NamedTuple):
    """A parameter and its slots, as the caller's own objects."""

    param: Any
    slots: Mapping[str, Any]  # By key, in the formula's order.
    label: str  # What to call the parameter in errors.
    grad_label: str


class _Group(NamedTuple):
    """Tensors that one kernel call can step."""

    dense: bool
    indices: list[int]
    params: Column
    slots: dict[str, Column]
    inputs: RepeatedInputs


def suits_fused_kernels(written: Sequence[Array]) -> bool:
    """Whether one tensor's arrays can all be walked as one flat range."""
    first = written[0]
    if not is_dense(first):
        return False
    return all(same_layout(first, array) and is_aligned(array) for array in written[1:])


def new_slot(call: Call, param: Array, values: Any) -> Array:
    """An array of these values, laid out so that the fused kernels can step it with `param`."""
    slot = call.xp.empty_like(param, order="K" if is_dense(param) else "C")
    with np.errstate(all="ignore"):  # A start beyond the dtype's range is for the rule to refuse.
        slot[...] = values
    return slot


class Tensors:
    """Parameters and their slots, checked once, and sorted into groups.

    It keeps their addresses, so it is valid only while a `Snapshot` of the entries' arrays holds.

    Attributes:
        params: The parameters as NumPy's or CuPy's arrays.
    """

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._leader = {entries[0].label: entries[0].param}
        self._torch_params = {i: e.param for i, e in enumerate(entries) if is_tensor(e.param)}
        self.params: list[Array] = []
        slots: list[dict[str, Array]] = []
        alike: dict[tuple[object, bool, tuple[str, ...]], list[int]] = {}
        with Call(**self._leader) as call:
            for index, entry in enumerate(entries):
                param = call.written(entry.label, entry.param)
                views = {
                    key: call.written(f"the {key} of {entry.label}", slot, param)
                    for key, slot in entry.slots.items()
                }
                self.params.append(param)
                slots.append(views)
                dense = suits_fused_kernels([param, *views.values()])
                alike.setdefault((param.dtype, dense, tuple(views)), []).append(index)
            footprint = call.footprint()
            call.nothing_written()

        self._groups = []
        for (_, dense, keys), indices in alike.items():
            params = Column.of([self.params[i] for i in indices])
            columns = {key: Column.of([slots[i][key] for i in indices]) for key in keys}
            inputs = RepeatedInputs([entries[i].grad_label for i in indices], params, footprint)
            self._groups.append(_Group(dense, indices, params, columns, inputs))

    @contextmanager
    def reading(self, grads: Sequence[Any], zeros: Sequence[int] = ()) -> Iterator[PendingStep]:
        """Enter the parameters' device, and check a gradient, or None, for each.

        Those whose indices are in `zeros` get a gradient of zero instead.
        """
        with Call(**self._leader) as call:
            values = list(grads)
            for index in zeros:
                values[index] = call.xp.zeros_like(self.params[index])
            # Slots are the optimizer's own, and in no autograd graph.
            moving = [param for i, param in self._torch_params.items() if grads[i] is not None]
            yield PendingStep(call, self._groups, values, moving)


class _Work(NamedTuple):
    """Tensors of a group that have a gradient. `dense` ones suit `step_many`."""

    dense: bool
    indices: list[int]
    grads: Column
    params: Column
    slots: dict[str, Column]

    def take(self, positions: list[int], dense: bool) -> _Work:
        slots = {key: column.take(positions) for key, column in self.slots.items()}
        grads, params = self.grads.take(positions), self.params.take(positions)
        return _Work(dense, [self.indices[i] for i in positions], grads, params, slots)


class PendingStep:
    """One step's gradients, checked, beside the tensors that they will move."""

    def __init__(
        self, call: Call, groups: Sequence[_Group], grads: Sequence[Any], torch_params: list[Any]
    ) -> None:
        self._call = call
        self._torch_params = torch_params
        self._work: list[_Work] = []
        for dense, indices, params, slots, inputs in groups:
            own = grads if len(groups) == 1 else [grads[index] for index in indices]
            positions = None
            if any(map(operator.is_, own, repeat(None))):
                positions = [i for i, grad in enumerate(own) if grad is not None]
                indices, own = [indices[i] for i in positions], [own[i] for i in positions]
                params = params.take(positions)
                slots = {key: column.take(positions) for key, column in slots.items()}
            if not own:
                continue
            if not dense:
                checked = inputs.read_strided(call, own, positions)
                self._work.append(_Work(False, indices, checked, params, slots))
                continue
            checked, strided = inputs.read(call, own, positions)
            work = _Work(True, indices, checked, params, slots)
            if strided:
                self._work.append(work.take(strided, dense=False))
                work = work.take(sorted({*range(len(own))} - {*strided}), dense=True)
            if work.indices:
                self._work.append(work)

    def norm(self) -> float:
        self._conform_grads()
        kernels = NORMS.on(self._call.backend)
        return joint_norm(fetch(self._call, [kernels.global_norm(w.grads) for w in self._work]))

    def measure(self, average: str) -> tuple[float, float, float, float]:
        """`Norms.measure` over all groups, where `average` is the key of b's slot."""
        self._conform_grads()
        kernels, results = NORMS.on(self._call.backend), []
        for dense, _, grads, params, slots in self._work:
            averages: Sequence[Array] = slots[average]
            if not dense:
                averages = list(map(self._call.conformed, averages, params))
            results.append(kernels.measure(grads, averages))
        norms, products, squares, nonzeros = zip(*fetch(self._call, results), strict=True)
        return joint_norm(norms), sum(products), sum(squares), sum(nonzeros)

    def apply(
        self,
        keys: Sequence[Key],
        coefficients_for: Callable[[Key, np.dtype[Any]], Coefficients],
        grad_scale: float = 1.0,
    ) -> None:
        """Step each tensor that has a gradient. Tensors with equal `keys` share coefficients."""
        kernels, launches = FIRST_ORDER.on(self._call.backend), []
        for dense, indices, grads, params, slots in self._work:
            own_keys = keys if len(indices) == len(keys) else [keys[index] for index in indices]
            alike = own_keys.count(own_keys[0]) == len(own_keys)  # Quicker than hashing them.
            distinct = own_keys[:1] if alike else dict.fromkeys(own_keys)
            rows = {key: row for row, key in enumerate(distinct)}
            coefficients = [coefficients_for(key, params[0].dtype) for key in rows]
            choices = [0] * len(indices) if alike else [rows[key] for key in own_keys]
            arguments = (coefficients, choices, grads, [params, *slots.values()])
            launches.append((kernels.step_many if dense else kernels.step_strided, arguments))
        # Coefficients can be refused, so nothing is written until all of them are made.
        if self._torch_params:
            mark_changed(self._torch_params)
        for step, arguments in launches:
            step(*arguments, grad_scale)

    def _conform_grads(self) -> None:
        """A gradient that is read twice is worth bringing into its parameter's layout and dtype."""
        for position, work in enumerate(self._work):
            if not work.dense:
                grads = Column.of(list(map(self._call.conformed, work.grads, work.params)))
                self._work[position] = work._replace(grads=grads)


class Guard(CheckedSettings):
    """What to do about a large or non-finite gradient. Both options share one read of it."""

    SETTINGS: ClassVar = {
        "max_grad_norm": optional(partial(POSITIVE, finite=False)),
        "skip_nonfinite": FLAG,
    }

    def inspect(self, pending: PendingStep) -> tuple[StepInfo, float]:
        """Whether to step, and by what to scale the gradients."""
        if self.max_grad_norm is None and not self.skip_nonfinite:
            return StepInfo(True, None), 1.0
        norm = pending.norm()
        if not self.admits(norm):
            return StepInfo(False, norm), 1.0
        return StepInfo(True, norm), clip_factor(norm, self.max_grad_norm or math.inf)

    def admits(self, norm: float) -> bool:
        """Whether a step may go ahead. A norm that is not finite is skipped, or else an error."""
        if not (math.isfinite(norm) or self.skip_nonfinite):
            raise _checks.NonFiniteError(
                f"the gradients' norm is {norm}; it must be finite. Nothing was changed. "
                "Pass skip_nonfinite=True to skip such steps."
            )
        return math.isfinite(norm)
