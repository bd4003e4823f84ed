"""What makes a step happen whole or not at all: a lock against threads, and a hold on Ctrl-C.

with self._lock:
    ...  # Check, and run the caller's functions. Nothing is written yet.
    with uninterrupted():
        ...  # Write the arrays and the counters.
"""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from types import FrameType
from typing import Any

# `signal` wraps these to return enums, which would cost more than a small step does.
_handlers: Any = sys.modules.get("_signal", signal)

# Ctrl-C, and the signals with which timeouts and job schedulers raise or save a checkpoint.
_NAMES = ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP", "SIGUSR1", "SIGUSR2")
_SIGNALS = [int(getattr(signal, name)) for name in _NAMES if hasattr(signal, name)]


class StepLock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock whose owner can be pickled and copied. The copy has a new lock."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return StepLock, ()


class uninterrupted:
    """A block in which signals' Python handlers wait. They run when it ends, and may raise then.

    Masking the signals would not do: another thread would take them, and Python would still run
    the handler in this one.
    """

    def __enter__(self) -> None:
        self._originals: dict[int, Any] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._holding = False
        if threading.current_thread() is threading.main_thread():  # No other runs handlers.
            for number in _SIGNALS:
                if callable(handler := _handlers.getsignal(number)):
                    self._originals[number] = handler
                    _handlers.signal(number, self._receive)
        self._holding = True

    def __exit__(self, *_: object) -> None:
        try:
            for number, handler in self._originals.items():
                _handlers.signal(number, handler)
        finally:
            self._holding = False
            self._deliver()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._pending[number] = frame
        if not self._holding:  # It came while the handlers were being exchanged.
            _handlers.signal(number, self._originals[number])
            self._deliver()

    def _deliver(self) -> None:
        if self._pending:
            number, frame = self._pending.popitem()
            try:
                self._originals[number](number, frame)
            finally:
                self._deliver()
