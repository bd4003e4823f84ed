"""How many cores this process may use."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

thread_share: ContextVar[float] = ContextVar("fastopt_thread_share", default=math.inf)
"""The most threads that a CPU kernel may use."""


def usable_cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


@contextlib.contextmanager
def at_most_threads(count: int) -> Iterator[None]:
    """Keep the kernels of a worker that shares its machine to the threads that it was given."""
    token = thread_share.set(count)
    try:
        yield
    finally:
        thread_share.reset(token)
