"""Which core a helper thread runs on, when other libraries' spinning threads leave none idle.

Linux then puts a woken thread on the waker's core, where the helper would only take turns with its
caller. And a helper that loses its core in the middle of a chunk waits a whole time slice to get it
back, even after its caller's core has fallen idle. Narrowing the helper's affinity for a moment
mends both. `place` is the address of the helper's `PLACE_BYTES`, which start as zeros.
"""

from __future__ import annotations

import sys

import numpy as np
from numba import types

from fastopt_kernels.cpu.atomics import acquire, compare_and_swap, exchange, load
from fastopt_kernels.cpu.runtime import kernel

_SET_BYTES = 128  # A bit for each core.

# Byte offsets in a place. Whoever has set the guard may use the two sets, and change the affinity.
_THREAD, _GUARD, _CLOCK, _SECONDS, _NANOSECONDS = range(0, 40, 8)
_ALLOWED, _WANTED, PLACE_BYTES = range(_SET_BYTES, 4 * _SET_BYTES, _SET_BYTES)
_ONLY, _ALL_BUT = np.array([0, -1])  # What a set of one core is xored with.

_AFFINITY = types.intc(types.intp, types.intp, types.intp)
_get_affinity = types.ExternalFunction("pthread_getaffinity_np", _AFFINITY)
_set_affinity = types.ExternalFunction("pthread_setaffinity_np", _AFFINITY)
_get_core = types.ExternalFunction("sched_getcpu", types.intc())
_get_thread = types.ExternalFunction("PyThread_get_thread_ident", types.intp())
_get_clock = types.ExternalFunction("pthread_getcpuclockid", types.intc(types.intp, types.intp))
_read_clock = types.ExternalFunction("clock_gettime", types.intc(types.intc, types.intp))

if sys.platform == "linux":

    @kernel
    def current_core() -> int:
        return int(_get_core())

    @kernel
    def take_place(place: int) -> None:
        """A helper's first act."""
        _get_clock(_get_thread(), place + _CLOCK)
        exchange(place + _THREAD, _get_thread())

    @kernel
    def sleep_away_from(core: int, lock: int, place: int) -> None:
        """Wait for a lock on any other core. Once awake, the thread may move to that one again."""
        narrowed = _narrow(place, core, _ALL_BUT)
        acquire(lock, 1)
        if narrowed:
            _restore(place)

    @kernel
    def offer_core(place: int) -> None:
        """Move a helper that is not running to this core, which the caller is about to leave."""
        _read_clock(load(place + _CLOCK), place + _SECONDS)
        before = load(place + _NANOSECONDS)
        _read_clock(load(place + _CLOCK), place + _SECONDS)
        if load(place + _NANOSECONDS) == before and _narrow(place, current_core(), _ONLY):
            _restore(place)

    @kernel
    def _narrow(place: int, core: int, mode: int) -> bool:
        """Take the guard and narrow the helper's affinity, or do neither."""
        if core < 0 or not compare_and_swap(place + _GUARD, 0, 1):
            return False
        if not _get_affinity(load(place + _THREAD), _SET_BYTES, place + _ALLOWED):
            for word in range(_SET_BYTES // 8):
                wanted = ((word == core // 64) << core % 64) ^ mode
                exchange(place + _WANTED + 8 * word, load(place + _ALLOWED + 8 * word) & wanted)
            if not _set_affinity(load(place + _THREAD), _SET_BYTES, place + _WANTED):
                return True
        exchange(place + _GUARD, 0)
        return False

    @kernel
    def _restore(place: int) -> None:
        _set_affinity(load(place + _THREAD), _SET_BYTES, place + _ALLOWED)
        exchange(place + _GUARD, 0)

else:

    @kernel
    def current_core() -> int:
        return 0

    @kernel
    def take_place(place: int) -> None:
        pass

    @kernel
    def sleep_away_from(core: int, lock: int, place: int) -> None:
        acquire(lock, 1)

    @kernel
    def offer_core(place: int) -> None:
        pass
