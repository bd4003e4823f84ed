"""A pool of pathos processes that never hangs on a dead worker.

pathos's own pools are cached between calls, pickle the function again for each chunk, and wait
for ever if a worker dies. So this one uses only pathos's processes and pipes.
"""

import math
import pickle
from collections.abc import Iterable, Iterator
from contextlib import suppress
from time import monotonic
from typing import Any

from fastopt._workers.errors import SamplingError
from fastopt._workers.parcel import pack
from fastopt._workers.protocol import LOOK_AHEAD, Reply, Task, encode
from fastopt._workers.worker import Worker
from fastopt_kernels.cores import usable_cores

_POLL_SECONDS = 0.25
# After a failure, earlier messages get this long to fail too, so that the first fault is the one
# reported, as it would be by a single process.
_GRACE_SECONDS = 1.0


class ProcessPool:
    """Hands each message to an idle worker, and watches pipes and processes together."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._workers: list[Worker] = []
        self._issued = 0

    def start(self, task: Task) -> None:
        from multiprocess import current_process

        if current_process().daemon:
            raise ValueError(
                "workers asks for processes, but this is itself a pool's worker, which cannot "
                "start any; use workers=1 here"
            )
        parcel = encode(pack(task))
        while len(self._workers) < self.size:
            self._workers.append(Worker(threads=max(1, usable_cores() // self.size)))
            self._workers[-1].start()
        for worker in self._workers:
            worker.send(parcel)

    def wait_until_loaded(self) -> None:
        """Raises `SamplingError` unless every worker has its task."""
        list(self.map([...] * self.size))

    def drop_task(self) -> None:
        """Have the idle workers free their task, after which `start` may give them another."""
        for worker in self._workers:
            with suppress(SamplingError):  # Its work is done, and the next task will miss it.
                worker.send(b"")

    def map(self, messages: Iterable[Any]) -> Iterator[Any]:
        waiting = map(encode, messages)
        upcoming = next(waiting, None)
        replies: dict[int, Reply] = {}
        wanted = self._issued  # Lower tickets belong to a map that was abandoned.
        deadline = math.inf
        while upcoming is not None or wanted < self._issued:
            for worker in self._workers:
                has_room = self._issued - wanted < LOOK_AHEAD * self.size
                if worker.ticket is None and upcoming is not None and has_room:
                    worker.ticket, self._issued = self._issued, self._issued + 1
                    worker.send(upcoming)
                    upcoming = next(waiting, None)
            if wanted in replies:
                wanted += 1
                yield replies.pop(wanted - 1).unwrap()
                continue
            replies.update(item for item in self._receive() if item[0] >= wanted)
            failed = [ticket for ticket, reply in replies.items() if reply.error is not None]
            if failed:
                deadline = min(deadline, monotonic() + _GRACE_SECONDS)
                if monotonic() > deadline:
                    replies[min(failed)].unwrap()

    def close(self) -> None:
        for worker in self._workers:
            worker.kill()
        while self._workers:
            self._workers.pop().release()

    def _receive(self) -> Iterator[tuple[int, Reply]]:
        """Wait a moment, and yield the replies that came, each with its message's ticket."""
        from multiprocess.connection import wait

        ready = wait([worker.pipe for worker in self._workers], _POLL_SECONDS)
        for worker in self._workers:
            if worker.pipe in ready:
                reply = pickle.loads(worker.receive())
                ticket, worker.ticket = worker.ticket, None
                assert ticket is not None
                yield ticket, reply
            # A dead worker's pipe closes, unless a child that it forked still holds it open.
            elif not worker.process.is_alive():
                raise worker.death()
