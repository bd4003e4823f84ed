"""Objects that live on a Dask cluster's workers, one on each, and are called in step."""

import sys
from collections.abc import Callable
from typing import Any

from fastopt._workers.errors import WorkerLostError

_PATIENCE = 1.0  # Seconds of silence after which we ask whether every worker is still there.


def is_dask_array(value: object) -> bool:
    module = sys.modules.get("dask.array")
    return module is not None and isinstance(value, module.Array)


class Actors:
    """An actor on each worker. Dask cannot rebuild one, so waiting watches for lost workers.

    Attributes:
        threads: How many each worker has, by its address.
    """

    def __init__(self, client: Any, actor_type: type) -> None:
        self._client = client
        self._actor_type = actor_type
        self.threads: dict[str, int] = dict(sorted(client.nthreads().items()))
        self._inputs: list[Any] = []
        self._placed: dict[str, Any] = {}
        self._actors: list[Any] = []

    def place(self, address: str, *arguments: Any) -> None:
        """Start making an actor there. A Dask array among its arguments is computed first."""
        client, there = self._client, [address]

        def send(value: object) -> Any:
            if is_dask_array(value):
                return client.compute(value, workers=there, allow_other_workers=True)
            return self._watch(lambda: client.scatter([value], workers=there, hash=False)[0])

        self._inputs.extend(map(send, arguments))
        self._placed[address] = client.submit(
            self._actor_type,
            *self._inputs[-len(arguments) :],
            actor=True,
            workers=there,
            pure=False,
        )

    def resume(self, replies: list[Any]) -> list[Any]:
        """Call each actor's `resume` with its own argument, and wait for all their results."""
        if not self._actors:
            self._connect()
        try:
            calls = self._watch(
                lambda: [a.resume(reply) for a, reply in zip(self._actors, replies, strict=True)]
            )
            return [self._wait(call.result) for call in calls]
        except OSError as error:
            raise WorkerLostError(f"a Dask worker could not be reached: {error}") from error

    def close(self) -> None:
        # Releasing an actor would not do, since a traceback can keep its handle alive.
        if self._client.status == "running":
            self._client.cancel(list(self._placed.values()))
        for future in self._inputs:
            future.release()

    def _connect(self) -> None:
        from distributed import Actor

        for address, future in self._placed.items():
            error = self._wait(future.exception)
            if error is not None:
                self._require_all_workers()
                raise error
            # A handle binds to the current client, which need not be the one that we were given.
            with self._client.as_current():
                self._actors.append(Actor(self._actor_type, address, future.key))
        while self._inputs:  # Each actor has its own copy by now.
            self._inputs.pop().release()

    def _wait(self, outcome: Callable[..., Any]) -> Any:
        while True:
            try:
                return self._watch(lambda: outcome(timeout=_PATIENCE))
            except TimeoutError:
                continue

    def _watch(self, action: Callable[[], Any]) -> Any:
        """Do something, and if it fails or times out, find out first whether a loss is why."""
        try:
            return action()
        except Exception:
            self._require_all_workers()
            raise

    def _require_all_workers(self) -> None:
        lost = sorted(self.threads.keys() - self._client.nthreads().keys())
        if lost:
            raise WorkerLostError(
                f"lost the Dask worker at {', '.join(lost)}, and with it a block of the problem"
            )
