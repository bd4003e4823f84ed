"""What makes a step happen whole or not at all: a lock against threads, and a hold on Ctrl-C.

with self._lock:
    ...  # Check, and run the caller's functions. Nothing is written yet.
    with uninterrupted():
        ...  # Write the arrays and the counters.
"""

from __future__ import annotations

import _thread
import ctypes
import os
import signal
import sys
import threading
import weakref
from types import FrameType
from typing import Any

# `signal` wraps these to return enums, which would cost more than a small step does.
_handlers: Any = sys.modules.get("_signal", signal)

# Ctrl-C, and the signals with which timeouts and job schedulers raise or save a checkpoint.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]

# Setting a Python handler evicts any that C code put in front of it, as Polars and faulthandler do.
_sigaction: Any = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_char * 256  # Room for a `struct sigaction`.

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


class StepLock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock whose owner can be pickled and copied. The copy has a new lock."""

    def __init__(self) -> None:
        _locks.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StepLock, ()


def _free_locks_of_other_threads() -> None:
    """Those threads do not exist in a forked child, which would wait for them for ever."""
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks_of_other_threads)


class uninterrupted:
    """A block in which signals' Python handlers wait. They run when it ends, and may raise then.

    Masking the signals would not do: another thread would take them, and Python would still run
    the handler in this one.
    """

    def __enter__(self) -> None:
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._holding = False
        if threading.current_thread() is threading.main_thread():  # No other runs handlers.
            for number in _SIGNALS:
                if callable(handler := _handlers.getsignal(number)):
                    _sigaction(number, None, action := _Action())
                    self._originals[number] = handler, action
                    _handlers.signal(number, self._receive)
        self._holding = True

    def __exit__(self, *_: object) -> None:
        try:
            for number in self._originals:
                self._restore(number)
        finally:
            self._holding = False
            self._deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._pending[number] = frame
        if not self._holding:  # It came while the handlers were being exchanged.
            self._restore(number)
            self._deliver()

    def _restore(self, number: int) -> None:
        handler, action = self._originals[number]
        _handlers.signal(number, handler)
        _sigaction(number, action, None)

    def _deliver(self) -> None:
        if self._pending:
            number, frame = self._pending.popitem()
            handler, _ = self._originals[number]
            try:
                handler(number, frame)
            finally:
                self._deliver()
