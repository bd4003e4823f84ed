"""How many cores there are, and how a worker keeps to its share of them."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)


def usable_cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with contextlib.suppress(OSError, ValueError):  # No such file, or a quota of "max".
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores, math.ceil(quota / period))
    return cores


def limit_threads(most: int) -> None:
    """Cap this process's BLAS, OpenMP and Numba threads, whether they are loaded yet or not."""
    from threadpoolctl import ThreadpoolController

    for name in _THREAD_VARIABLES:
        given = os.environ.get(name, "")
        if given.isdigit() and int(given) > 0:
            most = min(most, int(given))
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(most)))
    ThreadpoolController().limit(limits=most)
