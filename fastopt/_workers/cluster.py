"""A pool on the workers of a Dask cluster."""

import asyncio
import concurrent.futures
import contextlib
import pickle
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from time import monotonic, sleep
from typing import Any

from fastopt._workers.errors import SamplingError, describe
from fastopt._workers.parcel import pack
from fastopt._workers.protocol import LOOK_AHEAD, Task, encode

_POLL_SECONDS = 0.5
_RESTART_SECONDS = 10.0  # How long a cluster may be without workers, while Dask restarts them.
_CLOSING_SECONDS = 2.0  # How long to wait for the workers to drop the task.


class ClusterPool:
    """Submits each message as a Dask task. Dask runs a lost worker's tasks again on another.

    The task travels in a worker plugin, which the scheduler also gives to workers that join later.
    Scattered data would be lost with the workers that held it.

    Dask's futures live and die on the client's own thread. On the main thread, a Ctrl-C that came
    during the finaliser of one would be swallowed.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._name = f"fastopt-{uuid.uuid4().hex}"
        self._registered = False
        self._replies: deque[concurrent.futures.Future[bytes]] = deque()
        self._size = 1
        self._counted_at = 0.0

    @property
    def size(self) -> int:
        """The cluster's threads, counted again now and then, since workers come and go."""
        if monotonic() > self._counted_at + _POLL_SECONDS:
            with _cluster_faults():
                self._size = max(1, sum(self._client.nthreads().values()))
            self._counted_at = monotonic()
        return self._size

    def start(self, task: Task) -> None:
        from fastopt._workers.plugin import TaskPlugin

        plugin = TaskPlugin(pack(task))
        self._registered = True
        with _cluster_faults():
            try:
                self._client.register_plugin(plugin, name=self._name)
            except OSError:  # A worker died just then. Give the scheduler time to notice.
                sleep(_POLL_SECONDS)
                self._client.register_plugin(plugin, name=self._name)

    def map(self, messages: Iterable[Any]) -> Iterator[Any]:
        self._abandon()
        waiting = map(encode, messages)
        while True:
            batch = list(islice(waiting, max(0, LOOK_AHEAD * self.size - len(self._replies))))
            if not (batch or self._replies):
                return
            with _cluster_faults():
                if batch:
                    self._client.sync(self._submit, batch)
                reply = self._first_reply()
            yield pickle.loads(reply).unwrap()

    def close(self) -> None:
        # The cluster may be gone, and that must not hide the error which says so.
        with contextlib.suppress(Exception):
            self._abandon()
            if self._registered and self._client.status == "running":
                self._client.sync(self._unregister, callback_timeout=_CLOSING_SECONDS)

    async def _submit(self, batch: list[bytes]) -> None:
        from fastopt._workers.plugin import answer

        loop = asyncio.get_running_loop()
        for future in self._client.map(answer, [self._name] * len(batch), batch, pure=False):
            self._replies.append(asyncio.run_coroutine_threadsafe(_fetch(future), loop))

    async def _unregister(self) -> None:
        # A worker cannot answer while a sample holds its interpreter's lock. It does so afterwards.
        await asyncio.shield(self._client.unregister_worker_plugin(self._name))

    def _first_reply(self) -> bytes:
        """Wait for the oldest task, unless a later one fails or no worker is left to run it."""
        last_staffed = monotonic()
        while not concurrent.futures.wait([self._replies[0]], _POLL_SECONDS).done:
            for reply in self._replies:
                if reply.done():
                    pickle.loads(reply.result()).unwrap()
            if self._client.nthreads():
                last_staffed = monotonic()
            elif monotonic() > last_staffed + _RESTART_SECONDS:
                raise SamplingError(
                    f"the Dask cluster has had no workers for {_RESTART_SECONDS:g} seconds. If it "
                    "is still starting, call client.wait_for_workers first"
                )
        return self._replies.popleft().result()

    def _abandon(self) -> None:
        while self._replies:
            self._replies.pop().cancel()


async def _fetch(future: Any) -> bytes:
    """A Dask future's result, however long it takes to arrive. Cancelling this drops the task."""
    try:
        await future.exception()  # Waits for the task to end, in any way.
    except BaseException:
        future.release()
        raise
    # The client merges downloads, so cancelling one would break others, even the caller's own.
    download: asyncio.Future[bytes] = asyncio.ensure_future(future.result())
    download.add_done_callback(lambda _: future.release())
    return await asyncio.shield(download)


@contextlib.contextmanager
def _cluster_faults() -> Iterator[None]:
    """Report a lost scheduler, or a task that has killed one worker after another, as ours."""
    try:
        yield
    except SamplingError:
        raise
    except Exception as error:
        raise SamplingError(f"the Dask cluster failed with {describe(error)}") from error
