"""The parameters of an optimizer class, with the slots and the step counts that it keeps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fastopt._atomic import StepLock
from fastopt._intake import Call, Snapshot
from fastopt._state.fields import SavedFields
from fastopt.first_order.rule import Slot
from fastopt.first_order.structure import Structure, require_keys
from fastopt.first_order.tensors import Entry, Tensors, new_slot
from fastopt_kernels.arrays import Array, namespace


class Parameters:
    """The caller's array, or sequence or dict of arrays, and our own slots beside each.

    Attributes:
        lock: Held by whoever steps, saves or loads.
        steps: How many steps have been applied.
        steps_of_each: How many of them each parameter took part in.
    """

    _slots: list[dict[str, Array]]
    _tensors: Tensors
    _snapshot: Snapshot | None

    def __init__(self, params: Any, slots: Sequence[Slot]) -> None:
        self._structure = Structure("params", params)
        if not self._structure.values:
            raise ValueError("params is empty; it must hold at least one array")
        self._labels = self._structure.labels("params")
        self.lock = StepLock()
        self.steps, self.steps_of_each = 0, [0] * len(self._labels)
        self._replace_slots(slots, lambda index, slot, param: slot.start)

    def __repr__(self) -> str:
        return "<1 array>" if len(self._labels) == 1 else f"<{len(self._labels)} arrays>"

    def __getstate__(self) -> dict[str, Any]:
        # A copy's addresses would be those of the original's arrays.
        return {**vars(self), "_tensors": None, "_snapshot": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Unpickled arrays may be read-only, as joblib's are.
        self._slots = [{key: a.copy(order="K") for key, a in own.items()} for own in self._slots]

    def tensors(self) -> Tensors:
        """The arrays that the caller's collection holds now, checked again if any has changed."""
        params = self._structure.refresh()
        if self._snapshot is None or not self._snapshot.holds(params):
            grad_labels = self._structure.labels("grads")
            self._snapshot = None
            self._tensors = Tensors(
                list(map(Entry, params, self._slots, self._labels, grad_labels))
            )
            self._snapshot = Snapshot(params)
        return self._tensors

    def match(self, grads: Any) -> list[Any]:
        """The gradient, or None, for each parameter."""
        return self._structure.match("grads", grads)

    def count_step(self, grads: Sequence[Any]) -> None:
        counts = zip(self.steps_of_each, grads, strict=True)
        self.steps_of_each = [taken if grad is None else taken + 1 for taken, grad in counts]
        self.steps += 1

    def state_dict(self) -> dict[str, Any]:
        """The step counts, and a copy of each parameter's slots, by its key or position."""
        with self._call() as call:
            params = {
                key: {"step": step, **{name: call.result(a.copy()) for name, a in slots.items()}}
                for key, step, slots in zip(
                    self._structure.keys, self.steps_of_each, self._slots, strict=True
                )
            }
        return {"steps": self.steps, "params": params}

    def load(self, saved: SavedFields, slots: Sequence[Slot]) -> None:
        """Take on what `state_dict` gave, all of it or none, with the slots of the saved rule."""
        steps, section = saved.count("steps"), saved.section("params")
        require_keys(section.name, section.entries, self._structure.keys)
        entries = [section.section(key) for key in self._structure.keys]
        steps_of_each = [entry.count("step") for entry in entries]

        def values(index: int, slot: Slot, param: Array) -> Array:
            array = entries[index].array(slot.key, shape=param.shape, dtype=param.dtype)
            return namespace(param).asarray(array)

        self._replace_slots(slots, values)
        self.steps, self.steps_of_each = steps, steps_of_each

    def _replace_slots(
        self, slots: Sequence[Slot], values: Callable[[int, Slot, Array], Any]
    ) -> None:
        current = self._structure.refresh()
        with self._call() as call:
            params = list(map(call.written, self._labels, current))
            call.refuse_overlaps()
            self._slots = [
                {slot.key: new_slot(call, param, values(index, slot, param)) for slot in slots}
                for index, param in enumerate(params)
            ]
            call.nothing_written()
        self._snapshot = None

    def _call(self) -> Call:
        return Call(**{self._labels[0]: self._structure.values[0]})
