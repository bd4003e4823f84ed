"""Pools that map messages to results through one task: here, in processes, or on a Dask cluster."""

import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from fastopt import _checks
from fastopt._workers.kept import KeptProcesses
from fastopt._workers.processes import ProcessPool
from fastopt._workers.protocol import Pool, Task
from fastopt._workers.serial import SerialPool
from fastopt_kernels.cores import usable_cores

__all__ = ["KeptProcesses", "Pool", "check_workers", "is_client", "open_pool"]


def is_client(workers: Any) -> bool:
    """Whether this is a Dask client. One that cannot be used is refused."""
    distributed = sys.modules.get("distributed")
    if distributed is None or not isinstance(workers, distributed.Client):
        return False
    if workers.asynchronous:
        raise ValueError("workers is an asynchronous Dask Client; it must be a blocking one")
    if workers.status != "running":
        raise ValueError(f"workers is a Dask Client that is {workers.status}; it must be running")
    return True


def check_workers(workers: Any) -> Any:
    """A count of at least one, with -1 replaced by the number of cores, or a Dask client."""
    if is_client(workers):
        return workers
    needed = "workers must be a count of processes, -1 for all cores, or a Dask Client"
    try:
        count = _checks.count("workers", workers, at_least=-sys.maxsize)
    except TypeError:
        raise TypeError(f"{needed}; got {workers!r}") from None
    if count < 1 and count != -1:
        raise ValueError(f"{needed}; got {count}")
    return usable_cores() if count == -1 else count


@contextmanager
def open_pool(
    workers: Any, task: Task, most: int | None = None, kept: KeptProcesses | None = None
) -> Iterator[Pool]:
    """Yield a pool whose workers each have a copy of `task`, and release them on every way out.

    Args:
        workers: What `check_workers` returned. With one worker, the task runs in this process.
        task: Any function of one message. It is sent to each worker once.
        most: Start no more processes than this.
        kept: Where processes come from, and go back to if all went well.
    """
    pool: Pool
    if not isinstance(workers, int):
        from fastopt._workers.cluster import ClusterPool  # asyncio is slow to import.

        pool = ClusterPool(workers)
    else:
        count = workers if most is None else min(workers, most)
        if kept is not None and count > 1:
            with kept.lent(count, task) as pool:
                yield pool
            return
        pool = ProcessPool(count) if count > 1 else SerialPool()
    with closing(pool):
        pool.start(task)
        yield pool
