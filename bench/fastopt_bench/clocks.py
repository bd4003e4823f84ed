"""Clocks for the host and for a card."""

import time

from fastopt_kernels.arrays import device_module

_IDLE_WINDOW = 0.01  # Other threads' CPU time is only brought up to date at scheduler ticks.
_LONGEST_PAUSE = 0.3


class Clock:
    """Times a stretch of calls by the wall clock."""

    shortest_sample = 2e-4
    """Quicker calls are timed in batches that last this many seconds."""

    def settle(self) -> None:
        """Wait until the last contender has stopped using the hardware."""
        wait_for_idle_threads()

    def start(self) -> None:
        self._started = time.perf_counter()

    def stop(self) -> float:
        return time.perf_counter() - self._started


class EventClock(Clock):
    """The time between two CUDA events on the default stream, which CuPy and PyTorch share."""

    # Long enough that only the first launch of a batch finds the card's queue empty.
    shortest_sample = 2e-2

    def __init__(self) -> None:
        self._cuda = device_module().cuda
        self._first, self._last = self._cuda.Event(), self._cuda.Event()

    def settle(self) -> None:
        self._cuda.Device().synchronize()

    def start(self) -> None:
        self._first.record()

    def stop(self) -> float:
        self._last.record()
        self._last.synchronize()
        return float(self._cuda.get_elapsed_time(self._first, self._last)) / 1e3


def clock_for(device: str) -> Clock:
    return Clock() if device == "cpu" else EventClock()


def wait_for_idle_threads() -> None:
    """Sleep until this process's other threads do too: idle BLAS and OpenMP pools spin a while."""
    deadline = time.perf_counter() + _LONGEST_PAUSE
    while time.perf_counter() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_WINDOW)
        if time.process_time() - before < _IDLE_WINDOW / 4:
            return
