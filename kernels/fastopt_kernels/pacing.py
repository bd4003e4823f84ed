"""Keeps a loop's CPU kernels serial while other threads of the process occupy the cores.

After each product, OpenBLAS's threads spin for longer than most iterations last. A threaded kernel
then waits for a core whenever it starts, and its own idle threads slow the next product in turn.
Kernels give the same bits on any number of threads, so pacing changes only the time taken.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter, process_time, thread_time
from typing import Self

serial: ContextVar[bool] = ContextVar("fastopt_serial", default=False)
"""While true, `cpu.runtime.thread_count` gives 1."""

_WINDOW = 0.02  # Seconds. Other threads' CPU time is only counted at the scheduler's ticks.
_CROWDED = 0.7  # The share of the other cores' time from which we leave them alone.
_THREADED_WINDOWS = 30


@contextmanager
def serial_kernels(wanted: bool) -> Iterator[None]:
    """Keep the CPU kernels off cores that are known to be taken: by workers, or BLAS's threads."""
    token = serial.set(wanted or serial.get())
    try:
        yield
    finally:
        serial.reset(token)


class Pacer:
    """A block around a loop, which calls `lap` after each iteration.

    The loop starts serially, which shows how busy the rest of the process keeps the other cores.
    If they are mostly idle it runs with threads for a long stretch, and then looks again.
    """

    def __enter__(self) -> Self:
        self._token = serial.set(True)
        self._laps = 0
        self._next_window = 1  # The first iteration may have to load or compile kernels.
        self._opened = (0.0, 0.0)
        return self

    def __exit__(self, *error: object) -> None:
        serial.reset(self._token)

    def lap(self) -> None:
        self._laps += 1
        watched = self._laps - self._next_window
        if watched == 0:
            self._open_window()
        elif watched > 0 and (elapsed := perf_counter() - self._opened[0]) >= _WINDOW:
            if _others_time() - self._opened[1] >= _CROWDED * elapsed * (_cores() - 1):
                self._open_window()
            else:
                serial.set(False)
                self._next_window = self._laps + _THREADED_WINDOWS * watched

    def _open_window(self) -> None:
        serial.set(True)
        self._next_window, self._opened = self._laps, (perf_counter(), _others_time())


def _others_time() -> float:
    return process_time() - thread_time()


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
