"""Keeps a helper thread from waking up on its caller's core.

When no core is idle, as when BLAS's threads spin, Linux puts a woken thread on the waker's core.
The helper would then take turns with the caller, while the other cores go on spinning.
"""

from __future__ import annotations

import sys

from numba import types

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.atomics import acquire
from fastopt_kernels.cpu.runtime import kernel

_MOST_CORES = 1024
MASKS = (2, _MOST_CORES // 8)
"""The shape of the bytes that `sleep_away_from` needs as scratch space."""

_AFFINITY = types.intc(types.intc, types.intp, types.intp)
_get_affinity = types.ExternalFunction("sched_getaffinity", _AFFINITY)
_set_affinity = types.ExternalFunction("sched_setaffinity", _AFFINITY)
_get_core = types.ExternalFunction("sched_getcpu", types.intc())

if sys.platform == "linux":

    @kernel
    def current_core() -> int:
        return int(_get_core())

    @kernel
    def sleep_away_from(core: int, lock: int, masks: Array) -> None:
        """Wait for a lock on any other core. Once awake, the thread may move to that one again."""
        allowed, others = masks[0], masks[1]
        narrowed = False
        if 0 <= core < _MOST_CORES and not _get_affinity(0, allowed.size, allowed.ctypes.data):
            for byte in range(allowed.size):
                others[byte] = allowed[byte] & ~((byte == core // 8) << core % 8)
            narrowed = not _set_affinity(0, others.size, others.ctypes.data)
        acquire(lock, 1)
        if narrowed:
            _set_affinity(0, allowed.size, allowed.ctypes.data)

else:

    @kernel
    def current_core() -> int:
        return 0

    @kernel
    def sleep_away_from(core: int, lock: int, masks: Array) -> None:
        acquire(lock, 1)
