"""Worker processes that serve one task after another, since starting them takes seconds."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from fastopt._workers.errors import SamplingError
from fastopt._workers.processes import ProcessPool
from fastopt._workers.protocol import Task


class KeptProcesses:
    """Keeps a pool between tasks. Its processes end with this object, and a copy has its own."""

    def __init__(self) -> None:
        self._pool: ProcessPool | None = None
        self._started_with: object = None
        self._end: Callable[[], object] = lambda: None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return KeptProcesses, ()

    @contextmanager
    def lent(self, size: int, task: Task) -> Iterator[ProcessPool]:
        """Yield a pool with this task. After a fault its workers may be busy, so they are ended."""
        try:
            pool = self._pool_with(size, task)
            yield pool
            pool.drop_task()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._pool = None
        self._end()

    def _pool_with(self, size: int, task: Task) -> ProcessPool:
        from multiprocess.util import Finalize

        # A process inherits these when it starts, and a forked child must not use its parent's.
        now = size, os.getpid(), os.getcwd(), list(sys.path), dict(os.environ)
        if self._pool is not None and now == self._started_with:
            # A worker may have died meanwhile, or a module may not bear a second import.
            with suppress(SamplingError):
                self._pool.start(task)
                self._pool.wait_until_loaded()
                return self._pool
        self.close()
        pool = self._pool = ProcessPool(size)
        # Unlike `weakref.finalize`, this does nothing in a forked child.
        self._started_with, self._end = now, Finalize(self, pool.close, exitpriority=0)
        pool.start(task)
        return pool
