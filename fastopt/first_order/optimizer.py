"""What the optimizers on plain arrays share: parameters, slots, a schedule and saved state."""

from __future__ import annotations

import operator
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from itertools import repeat, zip_longest
from typing import Any, ClassVar, TypeAlias

import numpy as np

from fastopt import _checks
from fastopt._atomic import StepLock, uninterrupted
from fastopt._intake import Call
from fastopt._intake.trees import require_keys
from fastopt._state.fields import SavedFields
from fastopt.first_order.guard import Guard, StepInfo
from fastopt.first_order.storage import Slot, Storage
from fastopt.first_order.structure import Structure
from fastopt.first_order.tensors import Entry, Tensors
from fastopt_kernels.arrays import Array, is_dense, namespace
from fastopt_kernels.dtypes import DType, arithmetic_dtype, raw
from fastopt_kernels.generic.rounding import store

Schedule: TypeAlias = float | Callable[[int], float]


def checked_schedule(name: str, schedule: Schedule) -> Schedule:
    return schedule if callable(schedule) else _checks.number(name, schedule, at_least=0)


def value_at(name: str, schedule: Schedule, step: int) -> float:
    if callable(schedule):
        return _checks.number(f"{name}({step})", schedule(step), at_least=0)
    return schedule


def saved_schedule(name: str, saved: SavedFields, current: Schedule) -> Schedule:
    """The schedule after loading. A function is saved as None, so the caller must give it again."""
    if callable(current):
        return current
    if saved[name] is None:
        raise ValueError(f"this state was saved with a function for {name}; pass that {name} again")
    return saved.number(name, at_least=0)


class ArrayOptimizer:
    """Steps the caller's array, or tree of arrays, and keeps slots beside each."""

    _SCHEDULE: ClassVar[str]  # Its keyword, which is also its saved key.
    _guard: Guard
    _slots: list[dict[str, Array]]
    _storage: Storage
    _tensors: Tensors | None

    def __init__(
        self, params: Any, slots: Sequence[Slot], schedule: Schedule, storage: Storage
    ) -> None:
        self._schedule = checked_schedule(self._SCHEDULE, schedule)
        self._params = Structure("params", params)
        if not self._params.values:
            raise ValueError("params is empty; it must hold at least one array")
        self._labels = self._params.tree.labels("params")
        self._lock = StepLock()
        self._steps, self._steps_of_each = 0, [0] * len(self._labels)
        self._replace_slots(slots, storage)

    @property
    def steps(self) -> int:
        """How many steps have been applied."""
        return self._steps

    def step(self, grads: Any) -> StepInfo:
        """Move the parameters in place. The gradients are only read, even when they are clipped.

        Args:
            grads: Mirrors `params`. A None passes that parameter over, with its slots and count.

        Raises:
            ValueError: The gradients' norm was needed, `skip_nonfinite` is not set, and the norm
                is not finite or the step would overflow. Nothing is changed.
        """
        with self._lock:
            grads = self._params.tree.leaves("grads", grads)
            given = list(map(operator.is_not, grads, repeat(None)))
            if not any(given):
                return StepInfo(False, None)
            rate = value_at(self._SCHEDULE, self._schedule, self._steps + 1)
            with uninterrupted():
                info = self._apply(self._current_tensors(), grads, rate)
                if info.applied:
                    self._steps_of_each = list(map(operator.add, self._steps_of_each, given))
                    self._steps += 1
            return info

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_tensors": None}  # It holds the addresses of the original's arrays.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Unpickled arrays may be read-only, as joblib's are.
        self._slots = [{key: _copy(a, "K") for key, a in own.items()} for own in self._slots]

    def _apply(self, tensors: Tensors, grads: list[Any], rate: float) -> StepInfo:
        """Step the tensors, with the schedule's value for this step."""
        raise NotImplementedError

    def _current_tensors(self) -> Tensors:
        """The arrays that the caller's collection holds now, checked again if any has changed."""
        params = self._params.refresh()
        if self._tensors is None or not self._tensors.snapshot.holds(params):
            labels = self._labels, self._params.tree.labels("grads")
            entries = map(Entry, params, self._slots, *labels, _numbers(self._params.keys))
            self._tensors = Tensors(list(entries))
        return self._tensors

    def _shared_state(self) -> dict[str, Any]:
        """The schedule, the guard, the step counts and a copy of the slots."""
        each = zip(self._params.keys, self._steps_of_each, self._slots, strict=True)
        with self._call() as call:
            params = {
                key: {"step": step, **{name: call.result(_copy(a, "C")) for name, a in own.items()}}
                for key, step, own in each
            }
        return {
            self._SCHEDULE: None if callable(self._schedule) else self._schedule,
            "guard": self._guard.as_dict(),
            "steps": self._steps,
            "params": params,
        }

    def _load_shared_state(
        self, saved: SavedFields, slots: Sequence[Slot], storage: Storage
    ) -> None:
        """Take on all of it or none."""
        schedule = saved_schedule(self._SCHEDULE, saved, self._schedule)
        guard, steps = Guard(saved.section("guard")), saved.count("steps")
        section = saved.section("params")
        require_keys(section.name, section.entries, self._params.keys)
        entries = [section.section(key) for key in self._params.keys]
        steps_of_each = [entry.count("step") for entry in entries]
        self._replace_slots(slots, storage, entries)
        self._schedule, self._guard = schedule, guard
        self._steps, self._steps_of_each = steps, steps_of_each

    def _replace_slots(
        self, slots: Sequence[Slot], storage: Storage, saved: Sequence[SavedFields] = ()
    ) -> None:
        """Make each parameter's slots, from their starts or else from its saved entry."""
        current, replacements = self._params.refresh(), []
        with self._call() as call:
            params = list(map(partial(call.written, narrow=True), self._labels, current))
            call.refuse_overlaps()
            for label, param, entry in zip_longest(self._labels, params, saved):
                dtype = storage.slot_array_dtype(label, param.dtype, slots)
                replacements.append({s.key: _new_slot(s, param, dtype, entry) for s in slots})
            call.nothing_written()
        self._slots, self._storage, self._tensors = replacements, storage, None

    def _call(self) -> Call:
        return Call(**{self._labels[0]: self._params.values[0]})

    def _params_repr(self) -> str:
        return "<1 array>" if len(self._labels) == 1 else f"<{len(self._labels)} arrays>"


def _new_slot(slot: Slot, param: Array, dtype: DType, saved: SavedFields | None) -> Array:
    """It is laid out so that the fused kernels can step it with `param`."""
    xp = namespace(param)
    if saved is None:
        values = np.empty((), dtype)
        with np.errstate(all="ignore"):  # A start beyond the range is for the rule to refuse.
            store(values, np.array(slot.start, arithmetic_dtype(dtype)))
    else:
        values = saved.array(slot.key, shape=param.shape, dtype=dtype)
    array = xp.empty_like(param, dtype, "K" if is_dense(param) else "C")
    raw(array)[...] = xp.asarray(raw(values)) if values.ndim else raw(values).item()
    return array


def _copy(array: Array, order: str) -> Array:
    copy = namespace(array).empty_like(array, order=order)
    raw(copy)[...] = raw(array)
    return copy


def _numbers(keys: Sequence[Any]) -> list[int]:
    """What keys each tensor's rounding: its name, if any, since a dict's order may change."""
    return [
        zlib.crc32(key.encode(errors="replace")) if isinstance(key, str) else position
        for position, key in enumerate(keys)
    ]
