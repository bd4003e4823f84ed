"""The user's side of a partitioned solve: it places the parts, then relays their messages."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt._backend import backend_for
from fastopt.primal_dual import intake
from fastopt.primal_dual.driver import Outcome, Plan, Snapshot
from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.partition.layout import Part, join, split
from fastopt.primal_dual.partition.worker import Assignment, Message, PartActor
from fastopt.primal_dual.penalties import Structure
from fastopt.primal_dual.results import Monitor, WorkerLostError
from fastopt_kernels.arrays import Array, to_host

_PATIENCE = 1.0  # Seconds of silence after which we ask whether every worker is still there.


def check_workers(workers: Any, A: object) -> None:
    if workers is None:
        if intake.is_dask_array(A):
            raise ValueError("A is a Dask array; pass its Client as workers, or compute A first")
        return
    distributed = sys.modules.get("distributed")
    if distributed is None or not isinstance(workers, distributed.Client):
        raise TypeError(f"workers must be a Dask Client or None, got {workers!r}")
    if workers.asynchronous:
        raise ValueError("workers is an asynchronous Client; it must be a blocking one")
    if workers.status != "running":
        raise ValueError(f"workers is a Client that is {workers.status}; it must be running")
    if not workers.nthreads():
        raise ValueError("workers is a Client with no workers; call its wait_for_workers first")


def solve_partitioned(
    client: Any,
    A: Any,
    loss: Loss,
    structure: Structure,
    plan: Plan,
    start: tuple[Array | None, Array | None],
    monitor: Monitor,
    *,
    on_device: bool,
) -> Outcome:
    """Run `drive` with one part on each of the client's workers."""
    crew = _Crew(client)
    parts = split(structure, A.shape[1], len(crew.addresses))
    generic = backend_for(on_device=False) == "generic"
    x, y = start
    try:
        for address, part in zip(crew.addresses, parts, strict=True):
            unknowns = part.rows if structure.latent else part.columns
            own_start = (
                None if x is None else x[unknowns.indices],
                None if y is None else y[part.rows.indices],
            )
            first = part.columns.indices[0] if part.columns.indices.size else 0
            block = A[:, first : first + part.columns.indices.size]
            threads = crew.threads[address]
            assignment = Assignment(part, loss, plan, own_start, generic, on_device, threads)
            crew.place(address, block, assignment)
        return _relay(crew, parts, monitor)
    except WorkerLostError as error:
        error.partial = monitor.last_checked()
        if error.partial is not None:
            error.add_note(
                f"Its .partial is the state at step {error.partial.step}; pass it as warm_start."
            )
        raise
    finally:
        crew.dismiss()


def _relay(crew: _Crew, parts: list[Part], monitor: Monitor) -> Outcome:
    """Answer one message from every part at a time. They run in step, so all are of one kind."""
    replies: list[Any] = [None] * len(parts)
    while True:
        messages = crew.resume(replies)
        for kind, content in messages:
            if kind == "failed":
                raise content
        (kind,) = {message.kind for message in messages}
        contents = [message.content for message in messages]
        if kind == "add":
            replies = [np.sum(contents, axis=0)] * len(parts)
        elif kind == "swap":
            replies = [
                [(sender, parcels[k]) for sender, parcels in enumerate(contents) if k in parcels]
                for k in range(len(parts))
            ]
        elif kind == "report":
            replies = [monitor.report(_joined(contents, parts))] * len(parts)
        else:
            statuses, snapshots, flags = map(list, zip(*contents, strict=True))
            is_zero = join(flags, [part.blocks for part in parts])
            return Outcome(statuses[0], _joined(snapshots, parts), is_zero)


def _joined(pieces: list[Snapshot], parts: list[Part]) -> Snapshot:
    first, rows = pieces[0], [part.rows for part in parts]
    return first._replace(
        x=join([piece.x for piece in pieces], [part.columns for part in parts]),
        dual=join([piece.dual for piece in pieces], rows),
        latent=None if first.latent is None else join([piece.latent for piece in pieces], rows),
    )


class _Crew:
    """An actor on each worker. Dask cannot rebuild one, so waiting watches for lost workers."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self.threads: dict[str, int] = client.nthreads()
        self.addresses = sorted(self.threads)
        self._inputs: list[Any] = []
        self._placed: list[Any] = []
        self._actors: list[Any] = []

    def place(self, address: str, block: Any, assignment: Assignment) -> None:
        client, there = self._client, [address]

        def send(value: object) -> Any:
            return self._watch(lambda: client.scatter([value], workers=there, hash=False)[0])

        if intake.is_dask_array(block):
            held = client.compute(block, workers=there, allow_other_workers=True)
        else:
            held = send(to_host(block))
        self._inputs += [held, send(assignment)]
        self._placed.append(
            client.submit(PartActor, *self._inputs[-2:], actor=True, workers=there, pure=False)
        )

    def resume(self, replies: list[Any]) -> list[Message]:
        if not self._actors:
            self._connect()
        try:
            calls = self._watch(
                lambda: [a.resume(reply) for a, reply in zip(self._actors, replies, strict=True)]
            )
            return [self._wait(call.result) for call in calls]
        except OSError as error:
            raise WorkerLostError(f"a Dask worker could not be reached: {error}") from error

    def dismiss(self) -> None:
        # Releasing an actor would not do, since a traceback can keep its handle alive.
        if self._client.status == "running":
            self._client.cancel(self._placed)
        for future in self._inputs:
            future.release()

    def _connect(self) -> None:
        from distributed import Actor

        for address, future in zip(self.addresses, self._placed, strict=True):
            error = self._wait(future.exception)
            if error is not None:
                self._check_attendance()
                raise error
            # A handle binds to the current client, which need not be the one that we were given.
            with self._client.as_current():
                self._actors.append(Actor(PartActor, address, future.key))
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
            self._check_attendance()
            raise

    def _check_attendance(self) -> None:
        lost = sorted(set(self.addresses) - set(self._client.nthreads()))
        if lost:
            raise WorkerLostError(
                f"lost the Dask worker at {', '.join(lost)}, and with it a block of the problem"
            )
