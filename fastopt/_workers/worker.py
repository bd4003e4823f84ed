"""The life of one worker process, and the parent's handle on it."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from fastopt._workers.errors import SamplingError
from fastopt._workers.parcel import ReceivedTask

_HAS_SIGNAL_MASK = hasattr(signal, "pthread_sigmask")
_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)
_starting = threading.Lock()


class Worker:
    """A process with a pipe of its own. No lock is shared, so killing one can block no other.

    It is spawned, since a forked child hangs once OpenMP or JAX has run in the parent.

    Attributes:
        ticket: The number of the message that it is working on, or None if it is idle.
    """

    def __init__(self, threads: int) -> None:
        from pathos.helpers import mp

        context = mp.get_context("spawn")
        self.pipe, self._far_end = context.Pipe()
        self.process = context.Process(target=_serve, args=(self._far_end, threads), daemon=True)
        self.ticket: int | None = None

    def start(self) -> None:
        with _interrupts_held(), _main_module_hidden():
            self.process.start()
        self._far_end.close()

    def send(self, message: bytes) -> None:
        try:
            self.pipe.send_bytes(message)
        except OSError:
            raise self.death() from None

    def receive(self) -> bytes:
        try:
            reply: bytes = self.pipe.recv_bytes()
        except (EOFError, OSError):
            raise self.death() from None
        return reply

    def death(self) -> SamplingError:
        """The error that says how this worker ended."""
        self.process.join(timeout=1)
        code = self.process.exitcode
        how = f"died with exit code {code}" if code is not None else "closed its pipe"
        if code is not None and -code in set(signal.Signals):
            how += f" ({signal.Signals(-code).name})"
        return SamplingError(f"worker process {self.process.pid} {how}", exit_code=code)

    def kill(self) -> None:
        if self.process.pid is not None:
            self.process.kill()

    def release(self) -> None:
        """Wait for a killed worker to end, and close what leads to it."""
        if self.process.pid is not None:
            self.process.join()
        self.pipe.close()
        self._far_end.close()


@contextlib.contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Keep a new process from running the user's script again, which would need a guard."""
    from pathos.helpers import mp

    with _starting:
        main = sys.modules["__main__"]
        start_method = mp.get_start_method(allow_none=True)
        try:
            sys.modules["__main__"] = ModuleType("__main__")
            yield
        finally:
            sys.modules["__main__"] = main
            mp.set_start_method(start_method, force=True)  # Starting a process fixes it.


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Have a new process inherit a blocked SIGINT, so that Ctrl-C cannot catch it starting up."""
    if not _HAS_SIGNAL_MASK:
        yield
        return
    from multiprocess import resource_tracker

    resource_tracker.ensure_running()  # Starting it later would unblock the signal.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _serve(pipe: Any, threads: int) -> None:
    """Serve one task after another, until killed."""
    # A terminal sends Ctrl-C to every process in its group. The parent decides what follows.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if _HAS_SIGNAL_MASK:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _limit_threads(threads)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            _serve_task(pipe)
            gc.collect()  # The task's functions and modules hold its data in cycles.


def _serve_task(pipe: Any) -> None:
    """Receive a task, and answer messages until an empty one."""
    with contextlib.closing(ReceivedTask(pickle.loads(pipe.recv_bytes()))) as task:
        while message := pipe.recv_bytes():
            reply = task.answer(message)
            if sys.stdout is not None:
                sys.stdout.flush()  # What the task printed would be lost when we are killed.
            pipe.send_bytes(reply)


def _limit_threads(most: int) -> None:
    """Cap this process's BLAS, OpenMP and Numba threads, whether they are loaded yet or not."""
    from threadpoolctl import ThreadpoolController

    for name in _THREAD_VARIABLES:
        given = os.environ.get(name, "")
        if given.isdigit() and int(given) > 0:
            most = min(most, int(given))
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(most)))
    ThreadpoolController().limit(limits=most)


def _end_with_parent() -> None:
    """A parent that is killed cannot stop its workers, so they watch for that themselves."""
    from multiprocess import parent_process

    parent_process().join()
    os._exit(1)
