"""Real Dask clusters of several processes, which never leave the loopback interface.

Dask's defaults serve a dashboard on every interface, and its in-process protocol finds the
machine's own address by way of an outside one. Tests must get their clusters from here.
"""

import atexit
import functools
import logging
import os
from contextlib import ExitStack, contextmanager

from tests.support.optional import need

_shared = ExitStack()


@contextmanager
def local_cluster(n_workers=2, *, threads_per_worker=1, restart=False):
    """Yield the client of a new cluster. A killed worker is replaced only if `restart` is set."""
    distributed = need("distributed")

    class WithoutRestarts(distributed.Nanny):
        async def _on_worker_exit(self, exitcode):
            await self.close(reason="worker-exited")

    with ExitStack() as stack:
        with _environment_kept():
            cluster = distributed.LocalCluster(
                n_workers=n_workers,
                threads_per_worker=threads_per_worker,
                processes=True,
                worker_class=distributed.Nanny if restart else WithoutRestarts,
                host="127.0.0.1",
                protocol="tcp",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
                memory_limit=0,
                silence_logs=logging.CRITICAL,
            )
        stack.enter_context(cluster)
        client = distributed.Client(cluster, set_as_default=False)
        stack.callback(client.close)
        client.wait_for_workers(n_workers, timeout=60)
        with _environment_kept():
            yield client


@functools.cache
def shared_client():
    """One cluster of two workers, which tests share. Do not kill its workers."""
    client = _shared.enter_context(local_cluster())
    atexit.register(close_shared_client)  # Before Dask's own handlers, which were added earlier.
    return client


def close_shared_client():
    """End that cluster and its threads in this process. The next `shared_client` starts another."""
    shared_client.cache_clear()
    _shared.close()


def worker_pids(client):
    """Each worker's process id, by its address."""
    return client.run(os.getpid)


@contextmanager
def _environment_kept():
    """Starting a worker sets OMP_NUM_THREADS and others in this process, for later tests too."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in need("dask").config.get("distributed.nanny.pre-spawn-environ"):
            if name in before:
                os.environ[name] = before[name]
            else:
                os.environ.pop(name, None)
