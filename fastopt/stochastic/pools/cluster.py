"""A pool on the workers of a Dask cluster."""

from __future__ import annotations

import contextlib
import pickle
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice
from time import monotonic, sleep
from typing import Any

from fastopt.stochastic.errors import SamplingError, describe
from fastopt.stochastic.pools.protocol import LOOK_AHEAD, Task, encode

_POLL_SECONDS = 0.5
_RESTART_SECONDS = 10.0  # How long a cluster may be without workers, while Dask restarts them.


class ClusterPool:
    """Submits each message as a Dask task. Dask runs a lost worker's tasks again on another.

    The task travels in a worker plugin, which the scheduler also gives to workers that join later.
    Scattered data would be lost with the workers that held it.
    """

    def __init__(self, client: Any) -> None:
        self._client = client
        self._name = f"fastopt-{uuid.uuid4().hex}"
        self._registered = False
        self._futures: deque[Any] = deque()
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
        from fastopt.stochastic.pools.plugin import TaskPlugin
        from fastopt.stochastic.pools.shipping import pickled

        plugin = TaskPlugin(pickled(task))
        self._registered = True
        with _cluster_faults():
            try:
                self._client.register_plugin(plugin, name=self._name)
            except OSError:  # A worker died just then. Give the scheduler time to notice.
                sleep(_POLL_SECONDS)
                self._client.register_plugin(plugin, name=self._name)

    def map(self, messages: Iterable[Any]) -> Iterator[Any]:
        from fastopt.stochastic.pools.plugin import answer

        self._abandon()
        waiting = map(encode, messages)
        while True:
            batch = list(islice(waiting, max(0, LOOK_AHEAD * self.size - len(self._futures))))
            if not (batch or self._futures):
                return
            with _cluster_faults():
                if batch:
                    names = [self._name] * len(batch)
                    self._futures += self._client.map(answer, names, batch, pure=False)
                reply = self._first_reply()
            yield pickle.loads(reply).unwrap()

    def close(self) -> None:
        # The cluster may be gone, and that must not hide the error which says so.
        with contextlib.suppress(Exception):
            self._abandon()
            if self._registered and self._client.status == "running":
                self._client.unregister_worker_plugin(self._name)

    def _first_reply(self) -> bytes:
        """Wait for the oldest task, unless a later one fails or no worker is left to run it."""
        last_staffed = monotonic()
        while True:
            with contextlib.suppress(TimeoutError):
                reply: bytes = self._futures[0].result(timeout=_POLL_SECONDS)
                # Left to `__del__`, this slow call would swallow a Ctrl-C that came during it.
                self._futures.popleft().release()
                return reply
            for future in self._futures:
                if future.done():
                    pickle.loads(future.result()).unwrap()
            if self._client.nthreads():
                last_staffed = monotonic()
            elif monotonic() > last_staffed + _RESTART_SECONDS:
                raise SamplingError(
                    f"the Dask cluster has had no workers for {_RESTART_SECONDS:g} seconds. If it "
                    "is still starting, call client.wait_for_workers first"
                )

    def _abandon(self) -> None:
        while self._futures:
            self._futures.pop().release()


@contextlib.contextmanager
def _cluster_faults() -> Iterator[None]:
    """Report a lost scheduler, or a task that has killed one worker after another, as ours."""
    try:
        yield
    except SamplingError:
        raise
    except Exception as error:
        raise SamplingError(f"the Dask cluster failed with {describe(error)}") from error
