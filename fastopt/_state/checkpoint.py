"""A file from which a long computation goes on after it was killed."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np

from fastopt._intake import is_array, on_host
from fastopt._state.fields import SavedFields
from fastopt._state.file import load_state, save_state

_LEAST_PAUSE = 0.5  # Seconds between two saves.
_WORK_PER_SAVE = 50  # Saving takes about one part in so many of the time, however large the state.


@contextmanager
def open_checkpoint(path: str | os.PathLike[str] | None, kind: str) -> Iterator[Checkpoint]:
    """Yield a checkpoint that no other run can open until the block, or this process, ends.

    Args:
        path: The file. With None, nothing is read or written.
        kind: Names the computation, so that another's file is never overwritten.
    """
    if path is None:
        yield Checkpoint(None, kind)
        return
    from filelock import FileLock, Timeout

    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"checkpoint must be a path, got {type(path).__name__}")
    # Absolute, since the gradient function or a callback may change the working directory.
    file = Path(path).resolve()
    if file.is_dir():
        raise ValueError(f"checkpoint {file} is a folder; it must be a file")
    if not file.parent.is_dir():
        raise ValueError(f"checkpoint {path} needs the folder {file.parent}; make it first")
    lock = FileLock(file.with_name(f".{file.name}.lock"))
    try:
        if os.access(file.parent, os.W_OK):  # Otherwise this run can only read it.
            lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(
            f"checkpoint {file} is in use by another run; give each run its own path"
        ) from None
    try:
        yield Checkpoint(file, kind)
    finally:
        lock.release()


class Checkpoint:
    """Keeps a state beside the settings that led to it, and refuses to resume under others."""

    def __init__(self, path: Path | None, kind: str) -> None:
        self.path, self._kind = path, kind
        self._settings: Mapping[str, Any] = {}
        self._saved: SavedFields | None = None
        self._next_save = 0.0
        if path is not None and path.exists():
            self._saved = SavedFields(load_state(path), kind, f"checkpoint {path}")

    def saved(self, *keys: str) -> Any:
        """Before `resume`: the entry under these nested keys, or None if there is no file."""
        if self._saved is None:
            return None
        return reduce(SavedFields.section, keys[:-1], self._saved)[keys[-1]]

    def resume(self, settings: Mapping[str, Any]) -> SavedFields | None:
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
            if not np.array_equal(theirs[name], ours)
        ]
        if differences:
            raise self.refusal("; ".join(differences))
        return saved.section("state")

    def refusal(self, difference: str) -> ValueError:
        """The error for a file that belongs to another computation."""
        return ValueError(
            f"checkpoint {self.path} was made with other settings: {difference}. "
            "Use the same settings, or give another path to start afresh"
        )

    def due(self) -> bool:
        """Whether it is time to save. The first save is due at once, to prove that saving works."""
        return self.path is not None and monotonic() >= self._next_save

    def save(self, state: Callable[[], Any]) -> None:
        """Replace the file, whole or not at all. `state` is called only if there is a file."""
        if self.path is None:
            return
        began = monotonic()
        save_state(self.path, {"kind": self._kind, "settings": self._settings, "state": state()})
        ended = monotonic()
        self._next_save = ended + max(_LEAST_PAUSE, _WORK_PER_SAVE * (ended - began))


def _plain(name: str, value: Any) -> Any:
    return on_host(name, value) if is_array(value) else value


def _difference(name: str, saved: Any, given: Any) -> str:
    if isinstance(given, np.ndarray):
        return f"{name} differs"
    return f"{name} was {saved!r} and is now {given!r}"
