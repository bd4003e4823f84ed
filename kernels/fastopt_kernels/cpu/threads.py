"""The threads under every CPU kernel.

A launcher asks `thread_count` how many to use, and passes that to a kernel, which calls
`parallel_for`. The caller works through the chunks itself. It also invites helper threads, which
join in if they get a core, and it never waits for one that has not started.

OpenMP, and so Numba's `prange`, instead waits for every thread of its team. Between two products
of NumPy, whose BLAS threads spin on the other cores, that takes a whole time slice for each loop.

Each helper has a seat, whose state passes between the caller (c) and the helper (h)::

    ASLEEP --c--> INVITED --h--> WORKING --c--> AWAITED
      ^            ^   |c           |h             |h
      |            |c  v            |              |
      +-----h----- IDLE <-----------+--------------+

Only a helper that is WORKING or AWAITED reads the job, and the caller returns only when none is.

Inside a PyTorch loop the spinning threads are themselves OpenMP's, and start at once. There the
caller borrows that team (`cores.borrowed_team`) in place of the helpers.
"""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import os
from typing import Any

import llvmlite.binding
import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from fastopt_kernels.cores import OpenMPTeam, borrowed_team, thread_share, usable_cores
from fastopt_kernels.cpu.atomics import (
    acquire,
    compare_and_swap,
    exchange,
    fetch_add,
    load,
    pause,
    release,
)
from fastopt_kernels.cpu.openmp import on_each_thread
from fastopt_kernels.cpu.placement import (
    PLACE_BYTES,
    current_core,
    offer_core,
    sleep_away_from,
    take_place,
)
from fastopt_kernels.cpu.runtime import kernel, share
from fastopt_kernels.cpu.tasks import build_task, run_task

_CHUNKS_PER_THREAD = 16
_SPINS = 1500  # Some 50 µs: enough to bridge two kernels of one call, and then the thread sleeps.

# The shared memory is the job, and then a seat for each thread, the caller's first. These are byte
# offsets in each. Blocks start two cache lines apart at least, since cores fetch lines in pairs.
_LINE_PAIR = 128
_BLOCK = _LINE_PAIR + PLACE_BYTES
_TASK, _ARGUMENTS, _TOTAL, _THREADS, _BACKWARDS, _FAILED, _CORE = range(0, 56, 8)
_BORROWER, _TEAM_START, _TEAM_SIZE, _CALLER, _ARRIVED, _FLOAT_MODES = range(56, 104, 8)
_STATE, _WAKE_UP, _CHUNKS_TAKEN, _OWN_FLOAT_MODES, _PLACE = 0, 8, 16, 64, _LINE_PAIR
# NumPy's integers, since Numba would compile a callee anew for each Python constant.
_IDLE, _INVITED, _WORKING, _AWAITED, _ASLEEP = np.arange(5)

_SYMBOL = "fastopt_thread_team"
_get_float_modes = types.ExternalFunction("fegetenv", types.intc(types.intp))
_set_float_modes = types.ExternalFunction("fesetenv", types.intc(types.intp))
_thread_id = types.ExternalFunction("PyThread_get_thread_ident", types.long_())


def thread_count(work: int, threshold: int) -> int:
    """How many threads to use: a second from `threshold` on, and another for each as much again."""
    if work < threshold:
        return 1
    threads = min(1 + work // threshold, most_threads())
    if threads > _team.size:
        _team.grow(threads)
    _team.borrow(borrowed_team.get())
    return threads


def most_threads() -> int:
    """What Numba's settings, the container's quota and a worker's share allow this thread."""
    try:
        numba.threading_layer()
    except ValueError:  # Nobody has set a count. Asking for it would start Numba's own threads.
        return min(_team.capacity, thread_share.get())
    return min(_team.capacity, thread_share.get(), int(_numba_threads()))


@numba.njit  # type: ignore[untyped-decorator]  # It cannot be cached.
def _numba_threads() -> int:
    """Compiled, because from Python this call takes a lock that forked processes share."""
    return numba.get_num_threads()  # type: ignore[no-any-return]


def _loop(*, backwards: bool) -> Any:
    def typed(_: Any, threads: Any, total: Any, body: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            task = build_task(context, builder, body, arguments, values[3])
            run = numba.typeof(_run)
            signature = run.get_call_type(context.typing_context, (types.int64,) * 5, {})
            order = context.get_constant(types.int64, int(backwards))
            context.get_function(run, signature)(builder, [*values[:2], *task, order])

        return types.void(types.int64, types.int64, body, arguments), generate

    return intrinsic(typed)


parallel_for = _loop(backwards=False)
"""In a kernel, `parallel_for(threads, total, body, arguments)` calls `body(*arguments, first, end)`
on ranges that cover `range(total)` once. No result may depend on where those ranges end."""

parallel_for_backwards = _loop(backwards=True)
"""Each thread starts where it ended a `parallel_for`, whose data are still in its cache."""


@intrinsic  # type: ignore[untyped-decorator]
def _job(_: Any) -> Any:
    """The shared memory's address. As a symbol, not a constant, it lets kernels be cached."""

    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        memory = ir.GlobalVariable(builder.module, ir.IntType(64), _SYMBOL)
        return builder.ptrtoint(memory, ir.IntType(64))

    return types.int64(), generate


@kernel
def _run(threads: int, total: int, task: int, arguments: int, backwards: int) -> None:
    job, threads = _job(), min(threads, total)
    caller = job + _BLOCK
    # One caller at a time has the helpers. Any other works alone.
    if threads > 1 and compare_and_swap(caller + _STATE, _IDLE, _WORKING):
        exchange(job + _TASK, task)
        exchange(job + _CORE, current_core())
        exchange(job + _ARGUMENTS, arguments)
        exchange(job + _TOTAL, total)
        exchange(job + _THREADS, threads)
        exchange(job + _BACKWARDS, backwards)
        _get_float_modes(job + _FLOAT_MODES)  # PyTorch can have one thread flush subnormals.
        helpers = range(caller + _BLOCK, caller + threads * _BLOCK, _BLOCK)
        exchange(caller + _CHUNKS_TAKEN, 0)
        for seat in helpers:
            exchange(seat + _CHUNKS_TAKEN, 0)
        if load(job + _BORROWER) == _thread_id():
            exchange(job + _CALLER, _thread_id())
            exchange(job + _ARRIVED, 1)
            on_each_thread(load(job + _TEAM_START), load(job + _TEAM_SIZE), _work_as_borrowed, job)
        else:
            for seat in helpers:
                if exchange(seat + _STATE, _INVITED) == _ASLEEP:
                    release(load(seat + _WAKE_UP))
            _take_chunks(job, caller)
        for seat in helpers:
            compare_and_swap(seat + _STATE, _INVITED, _IDLE)
            if _stays(seat, _WORKING) and compare_and_swap(seat + _STATE, _WORKING, _AWAITED):
                offer_core(seat + _PLACE)
                acquire(load(caller + _WAKE_UP), 1)
        failed = exchange(job + _FAILED, 0) != 0
        exchange(caller + _STATE, _IDLE)
    else:
        failed = total > 0 and not run_task(task, arguments, 0, total)
    if failed:
        raise MemoryError("a kernel could not allocate its scratch space")


@kernel
def _help(job: int, seat: int) -> None:
    """A helper's life."""
    take_place(seat + _PLACE)
    while True:
        if compare_and_swap(seat + _STATE, _INVITED, _WORKING):
            _set_float_modes(job + _FLOAT_MODES)
            _take_chunks(job, seat)
            if exchange(seat + _STATE, _IDLE) == _AWAITED:
                release(load(job + _BLOCK + _WAKE_UP))
        elif _stays(seat, _IDLE) and compare_and_swap(seat + _STATE, _IDLE, _ASLEEP):
            sleep_away_from(load(job + _CORE), load(seat + _WAKE_UP), seat + _PLACE)


@kernel
def _work_as_borrowed(job: int) -> None:
    """What each thread of a borrowed team does. Those beyond the job's count do nothing."""
    index = 0 if load(job + _CALLER) == _thread_id() else fetch_add(job + _ARRIVED, 1)
    if index < load(job + _THREADS):
        seat = job + (1 + index) * _BLOCK
        _get_float_modes(seat + _OWN_FLOAT_MODES)
        _set_float_modes(job + _FLOAT_MODES)
        _take_chunks(job, seat)
        _set_float_modes(seat + _OWN_FLOAT_MODES)


@kernel
def _take_chunks(job: int, own_seat: int) -> None:
    """A thread's own share first, so that it meets the same data each time, and then others'."""
    task, arguments = load(job + _TASK), load(job + _ARGUMENTS)
    total, threads = load(job + _TOTAL), load(job + _THREADS)
    chunks = min(_CHUNKS_PER_THREAD, -(-total // threads))
    for offset in range(threads):
        owner = ((own_seat - job) // _BLOCK - 1 + offset) % threads
        counter = job + (1 + owner) * _BLOCK + _CHUNKS_TAKEN
        while load(counter) < chunks:
            taken = fetch_add(counter, 1)
            if taken >= chunks:
                break
            chunk = chunks - 1 - taken if load(job + _BACKWARDS) else taken
            first, end = share(total, owner * chunks + chunk, threads * chunks)
            if first < end and not run_task(task, arguments, first, end):
                exchange(job + _FAILED, 1)


@kernel
def _stays(seat: int, state: int) -> bool:
    """Watch a seat for a moment, and say whether it kept this state."""
    for _ in range(_SPINS):
        if load(seat + _STATE) != state:
            return False
        pause()
    return True


class _Team:
    """The shared memory and the helpers. Neither is ever freed, so that an exit can come any time.

    Attributes:
        capacity: The most threads, the caller included.
        size: How many there are so far.
    """

    def __init__(self) -> None:
        self.capacity = int(numba.config.NUMBA_NUM_THREADS)
        if "NUMBA_NUM_THREADS" not in os.environ:
            self.capacity = min(self.capacity, usable_cores())
        allocate = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t)
        memory = allocate(("PyMem_RawMalloc", ctypes.pythonapi))((2 + self.capacity) * _BLOCK)
        self._job = memory + -memory % _LINE_PAIR
        self._loan = (ctypes.c_uint64 * 3).from_address(self._job + _BORROWER)
        llvmlite.binding.add_symbol(_SYMBOL, self._job)
        self.reset()

    def reset(self) -> None:
        """Start with no helpers, as a forked child must."""
        ctypes.memset(self._job, 0, (1 + self.capacity) * _BLOCK)
        self._growing = _thread.allocate_lock()
        self._add_seat(0)
        self.size = 1

    def grow(self, size: int) -> None:
        # Compile here, so that no helper is compiling when the interpreter exits or forks.
        helper = _help.compile((types.int64, types.int64))  # type: ignore[attr-defined]
        with self._growing:
            while self.size < size:
                seat = self._add_seat(self.size)
                self.size += 1
                # Not `threading`: a program that joins every thread it lists would hang. If no
                # thread can be started, the seat stays empty and the others do its share.
                with contextlib.suppress(RuntimeError):
                    _thread.start_new_thread(helper, (self._job, seat))

    def borrow(self, team: OpenMPTeam | None) -> None:
        """Say whose threads this thread's next job is to run on. Only the last to borrow does."""
        if team and team.process == os.getpid():
            self._loan[:] = [_thread.get_ident(), team.start, team.size]
        elif self._loan[0] == _thread.get_ident():
            self._loan[0] = 0

    def _add_seat(self, index: int) -> int:
        seat: int = self._job + (1 + index) * _BLOCK
        lock = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThread_allocate_lock", ctypes.pythonapi))()
        take = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_size_t, ctypes.c_int)
        take(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 0)
        ctypes.c_size_t.from_address(seat + _WAKE_UP).value = lock
        return seat


_team = _Team()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.reset)
