"""Checked reading of a state dict, for `load_state_dict` methods."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastopt import _checks
from fastopt._intake import is_array, on_host
from fastopt._state.format import ADDED_LATER
from fastopt_kernels.arrays import Array
from fastopt_kernels.dtypes import dtype_name


class SavedFields:
    """The entries of a state dict. Read all that you need before changing anything.

    Args:
        state: The dict.
        kind: The value that its "kind" entry must have, if any. `ADDED_LATER` completes it.
        name: What to call it in errors.
    """

    def __init__(self, state: object, kind: str | None = None, name: str = "state") -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f"{name} must be a dict from state_dict(), got {type(state).__name__}")
        if kind is not None and state.get("kind") != kind:
            raise ValueError(
                f"{name} is of kind {state.get('kind')!r}; it must be of kind {kind!r}"
            )
        self.entries: Mapping[Any, Any] = _completed(state, ADDED_LATER.get(kind or "", {}))
        self.name = name

    def __getitem__(self, key: object) -> Any:
        if key not in self.entries:
            raise ValueError(f"{self.name} has no entry {key!r}")
        return self.entries[key]

    def completed(self, record: str) -> SavedFields:
        """With the later entries of a record that several kinds hold, and that names no kind."""
        return SavedFields(_completed(self.entries, ADDED_LATER[record]), name=self.name)

    def count(self, key: str, *, at_least: int = 0) -> int:
        return _checks.count(self._label(key), self[key], at_least=at_least)

    def number(self, key: str, **bounds: Any) -> float:
        return _checks.number(self._label(key), self[key], **bounds)

    def section(self, key: object, kind: str | None = None) -> SavedFields:
        """An entry that is itself a dict."""
        return SavedFields(self[key], kind, self._label(key))

    def sections(self, key: str, length: int) -> list[SavedFields]:
        """An entry that is a list of so many dicts."""
        items = self[key]
        if not isinstance(items, (list, tuple)) or len(items) != length:
            found = len(items) if isinstance(items, (list, tuple)) else type(items).__name__
            raise ValueError(f"{self._label(key)} must list {length} entries, got {found}")
        return [
            SavedFields(item, name=f"{self._label(key)}[{index}]")
            for index, item in enumerate(items)
        ]

    def array(
        self, key: str, *, shape: tuple[int, ...] | None = None, dtype: DTypeLike | None = None
    ) -> Array:
        """A NumPy copy, in C order, of an array on any device. Nothing is cast or reshaped."""
        name, value = self._label(key), self[key]
        if not is_array(value):
            raise TypeError(f"{name} must be an array, got {type(value).__name__}")
        array = np.array(on_host(name, value, narrow=dtype is not None), order="C")
        if shape is not None and array.shape != shape:
            raise ValueError(f"{name} has shape {array.shape}; it must have shape {shape}")
        if dtype is not None and array.dtype != dtype:
            found, needed = dtype_name(array.dtype), dtype_name(np.dtype(dtype))
            raise TypeError(f"{name} has dtype {found}; it must have dtype {needed}")
        return array

    def _label(self, key: object) -> str:
        return f"{self.name}[{key!r}]"


def _completed(saved: Any, defaults: Any) -> Any:
    """A saved value with what it lacks filled in, at any depth. The original is left as it is."""
    if not (isinstance(defaults, dict) and defaults):
        return saved
    if isinstance(saved, (list, tuple)):
        return [_completed(item, defaults) for item in saved]
    if not isinstance(saved, Mapping):
        return saved
    entries = {**copy.deepcopy(defaults), **saved}
    return {key: _completed(value, defaults.get(key)) for key, value in entries.items()}
