"""A file from which a long computation goes on after it was killed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastopt._intake import is_array, on_host
from fastopt._state.fields import SavedFields
from fastopt._state.file import load_state, save_state
from fastopt.stochastic.streams import resolve_seed

_LEAST_PAUSE = 0.5  # Seconds between two saves.
_WORK_PER_SAVE = 50  # Saving takes about one part in so many of the time, however large the state.


class Checkpoint:
    """Keeps a state beside the settings that led to it, and refuses to resume under others.

    Args:
        path: The file. With None, nothing is read or written.
        kind: Names the computation, so that another's file is never overwritten.
    """

    def __init__(self, path: str | os.PathLike[str] | None, kind: str) -> None:
        if not (path is None or isinstance(path, (str, os.PathLike))):
            raise TypeError(f"checkpoint must be a path, got {type(path).__name__}")
        # Absolute, since the gradient function or a callback may change the working directory.
        self.path = None if path is None else Path(path).resolve()
        self._kind = kind
        self._settings: Mapping[str, Any] = {}
        self._saved: SavedFields | None = None
        self._next_save = 0.0
        if self.path is None:
            return
        if self.path.is_dir():
            raise ValueError(f"checkpoint {self.path} is a folder; it must be a file")
        if not self.path.parent.is_dir():
            raise ValueError(
                f"checkpoint {path} needs the folder {self.path.parent}; make it first"
            )
        if self.path.exists():
            self._saved = SavedFields(load_state(self.path), kind, f"checkpoint {self.path}")

    def seed(self, seed: int | None) -> int:
        """The seed to use. None means the saved one, or a fresh one if nothing is saved yet."""
        if seed is None and self._saved is not None:
            return self._saved.section("settings").count("seed")
        return resolve_seed(seed)

    def resume(self, settings: Mapping[str, Any]) -> Any:
        """The saved state, or None if there is none. Later saves record these settings."""
        if self.path is None:
            return None
        self._settings = {name: _plain(name, value) for name, value in settings.items()}
        saved, self._saved = self._saved, None
        if saved is None:
            return None
        theirs = saved.section("settings")
        differences = [
            _difference(name, theirs[name], ours)
            for name, ours in self._settings.items()
            if not _same(theirs[name], ours)
        ]
        if differences:
            raise self.refusal("; ".join(differences))
        return saved["state"]

    def refusal(self, difference: str) -> ValueError:
        """The error for a file that belongs to another computation."""
        return ValueError(
            f"checkpoint {self.path} was made with other settings: {difference}. "
            "Use the same settings, or give another path to start afresh"
        )

    def confirms(
        self, before: Any, compute: Callable[[], Any], dtype: DTypeLike, *, changed: str
    ) -> bool:
        """Whether a function gives its saved result again. False if it never repeats a result.

        Raises:
            ValueError: It repeats another result, so it has changed. `changed` is the reason given.
        """
        now = compute()
        if _alike(now, before, dtype):
            return True
        if _alike(compute(), now, dtype):
            raise self.refusal(changed)
        return False

    def due(self) -> bool:
        """Whether it is time to save. The first save is due at once, to prove that saving works."""
        return self.path is not None and monotonic() >= self._next_save

    def save(self, state: Any) -> None:
        """Replace the file, whole or not at all."""
        if self.path is None:
            return
        began = monotonic()
        save_state(self.path, {"kind": self._kind, "settings": self._settings, "state": state})
        ended = monotonic()
        self._next_save = ended + max(_LEAST_PAUSE, _WORK_PER_SAVE * (ended - began))


def _plain(name: str, value: Any) -> Any:
    return on_host(name, value) if is_array(value) else value


def _same(saved: Any, given: Any) -> bool:
    if isinstance(saved, np.ndarray) or isinstance(given, np.ndarray):
        return np.array_equal(saved, given)
    if isinstance(saved, Mapping) and isinstance(given, Mapping):
        return saved.keys() == given.keys() and all(_same(saved[key], given[key]) for key in given)
    if isinstance(saved, (list, tuple)) and isinstance(given, (list, tuple)):
        return len(saved) == len(given) and all(map(_same, saved, given))
    return bool(saved == given)


def _alike(one: Any, other: Any, dtype: Any) -> bool:
    """Equal but for rounding, which differs between machines and between thread counts."""
    scale = np.abs(other).max(initial=0, where=np.isfinite(other))
    return np.allclose(one, other, rtol=0, atol=np.finfo(dtype).eps ** 0.5 * scale)


def _difference(name: str, saved: Any, given: Any) -> str:
    if isinstance(given, np.ndarray):
        return f"{name} differs"
    return f"{name} was {saved!r} and is now {given!r}"
