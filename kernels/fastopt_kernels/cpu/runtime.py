"""How CPU kernels are compiled, and when they may use threads.

A kernel is a serial `@kernel` over a range of its work, and a separate `@threaded_kernel` that
deals such ranges out with `prange`. Its launcher asks `thread_count` which to call. Small calls
thus never pay for compiling, or for starting, the threads.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from threadpoolctl import ThreadpoolController

from fastopt_kernels.cores import thread_share
from fastopt_kernels.cpu.cache import KernelCache

Compiled = Callable[..., Any]

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC


def _compiler(*, parallel: bool = False, relax: tuple[str, ...] = ()) -> Callable[..., Compiled]:
    def compile_lazily(function: Callable[..., Any]) -> Compiled:
        # `fastmath` is always stated, or a kernel would inherit it from whichever called it first.
        dispatcher: Any = numba.njit(
            function,
            nogil=True,
            error_model="numpy",
            parallel=parallel,
            fastmath=set(relax) or False,
        )
        with contextlib.suppress(RuntimeError):  # No folder is writable: compile on every run.
            dispatcher._cache = KernelCache(function)
        compiled: Compiled = dispatcher
        return compiled

    return compile_lazily


kernel = _compiler()
"""Strict IEEE arithmetic, in the order written."""

summing_kernel = _compiler(relax=("reassoc", "contract"))
"""May reorder and fuse, without which no sum vectorises. NaN and infinity keep their meaning."""

threaded_kernel = _compiler(parallel=True)
"""A `prange` loop over calls of the other two kinds."""


@kernel
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """The range that `part` takes when `total` items are dealt evenly to `parts`."""
    return total * part // parts, total * (part + 1) // parts


def thread_count(work: int, threshold: int) -> int:
    """How many threads to use: one if `work` is under `threshold`, or if more would be unsafe."""
    if work < threshold or _forked or thread_share.get() == 1:
        return 1
    # The workqueue layer aborts the process if two threads enter it at once.
    if threading_layer() == "workqueue" and threading.current_thread() is not _main_thread:
        return 1
    return int(numba.get_num_threads())


@functools.cache
def threading_layer() -> str:
    """Start Numba's thread pool, undo what that does to global settings, and name its layer."""
    with _starting:
        start_method = multiprocessing.get_start_method(allow_none=True)
        # Numba sets the thread count of an OpenMP runtime that it may share with PyTorch.
        runtimes = ThreadpoolController().select(user_api="openmp").lib_controllers
        counts = [runtime.num_threads for runtime in runtimes]
        try:
            numba.get_num_threads()
        finally:
            for runtime, count in zip(runtimes, counts, strict=True):
                runtime.set_num_threads(count)
            if start_method is None:
                multiprocessing.set_start_method(None, force=True)
        return str(numba.threading_layer())


def _was_forked() -> bool:
    """Whether this process was forked before it imported us, perhaps with OpenMP already in use."""
    try:
        flags = Path("/proc/self/stat").read_text().rpartition(")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _go_serial() -> None:
    """GNU OpenMP hangs or aborts in a forked child, whoever used it in the parent."""
    global _forked
    _forked = True


_starting = threading.Lock()
_main_thread = threading.main_thread()
_forked = _was_forked()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_go_serial)
