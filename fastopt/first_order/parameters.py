"""The parameters of an optimizer class, with the moments and the step count that it keeps."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fastopt._intake import Call
from fastopt._state.fields import SavedFields
from fastopt.first_order.structure import Structure, require_keys
from fastopt.first_order.tensors import Tensors
from fastopt_kernels.arrays import Array, is_dense


class Parameters:
    """The caller's arrays, and our own beside each.

    Args:
        params: An array, or a sequence or dict of arrays.
        moments: The name and the starting value of each array to keep beside a parameter.

    Attributes:
        steps: How many steps each parameter has taken.
    """

    def __init__(self, params: Any, moments: Mapping[str, float]) -> None:
        self._structure = Structure("params", params)
        if not self._structure.values:
            raise ValueError("params is empty; it must hold at least one array")
        self._labels = self._structure.labels("params")
        self._moments: list[dict[str, Array]] = []
        with self._call() as call:
            for label, value in zip(self._labels, self._structure.values, strict=True):
                param = call.written(label, value)
                layout = {} if is_dense(param) else {"order": "C"}
                self._moments.append(
                    {key: call.xp.full_like(param, fill, **layout) for key, fill in moments.items()}
                )
            call.nothing_written()
        self.steps = [0] * len(self._labels)
        self._tensors: Tensors | None = self._bind()

    def __repr__(self) -> str:
        return "<1 array>" if len(self.steps) == 1 else f"<{len(self.steps)} arrays>"

    def __getstate__(self) -> dict[str, Any]:
        # A copy's views would not be views of the copied parameters.
        return {**vars(self), "_tensors": None}

    @property
    def tensors(self) -> Tensors:
        if self._tensors is None or self._tensors.have_moved():
            self._tensors = self._bind()
        return self._tensors

    def match(self, grads: Any) -> list[Any]:
        """The gradient, or None, for each parameter."""
        return self._structure.match("grads", grads)

    def count_step(self, indices: list[int]) -> None:
        for index in indices:
            self.steps[index] += 1

    def state_dict(self) -> dict[Any, Any]:
        """Each parameter's step count and a copy of its moments, by its key or position."""
        with self._call() as call:
            return {
                key: {"step": step, **{name: call.result(a.copy()) for name, a in moments.items()}}
                for key, step, moments in zip(
                    self._structure.keys, self.steps, self._moments, strict=True
                )
            }

    def load(self, saved: SavedFields) -> None:
        """Take on what `state_dict` gave, all of it or none."""
        require_keys(saved.name, saved.entries, self._structure.keys)
        entries = [saved.section(key) for key in self._structure.keys]
        steps = [entry.count("step") for entry in entries]
        copies = [
            (moment, entry.array(name, shape=moment.shape, dtype=moment.dtype))
            for entry, moments in zip(entries, self._moments, strict=True)
            for name, moment in moments.items()
        ]
        with self._call() as call:
            for moment, values in copies:
                moment[...] = call.xp.asarray(values)
        self.steps = steps

    def _call(self) -> Call:
        return Call(**{self._labels[0]: self._structure.values[0]})

    def _bind(self) -> Tensors:
        tensors = [
            {label: param, **{f"the {name} of {label}": array for name, array in moments.items()}}
            for label, param, moments in zip(
                self._labels, self._structure.values, self._moments, strict=True
            )
        ]
        return Tensors(tensors, self._structure.labels("grads"))
