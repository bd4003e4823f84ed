"""The user's side of a partitioned solve: it places the parts, then relays their messages."""

from typing import Any

import numpy as np

from fastopt._backend import backend_for
from fastopt._workers import is_client
from fastopt._workers.actors import Actors, is_dask_array
from fastopt._workers.errors import WorkerLostError
from fastopt.primal_dual.driver import Iterate, RunOptions, Start, Termination
from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.partition.layout import Part, join, split
from fastopt.primal_dual.partition.worker import Assignment, PartActor
from fastopt.primal_dual.penalties import PenaltyStructure
from fastopt.primal_dual.results import Monitor
from fastopt_kernels.arrays import to_host


def check_client(workers: Any, A: object) -> None:
    if workers is None:
        if is_dask_array(A):
            raise ValueError("A is a Dask array; pass its Client as workers, or compute A first")
    elif not is_client(workers):
        raise TypeError(f"workers must be a Dask Client or None, got {workers!r}")
    elif not workers.nthreads():
        raise ValueError("workers is a Client with no workers; call its wait_for_workers first")


def solve_partitioned(
    client: Any,
    A: Any,
    loss: Loss,
    structure: PenaltyStructure,
    plan: RunOptions,
    start: Start,
    monitor: Monitor,
    *,
    on_device: bool,
) -> Termination:
    """Run `drive` with one part on each of the client's workers."""
    actors = Actors(client, PartActor)
    parts = split(structure, A.shape[1], len(actors.threads))
    generic = backend_for(on_device=False) == "generic"
    x, y = start
    try:
        for (address, threads), part in zip(actors.threads.items(), parts, strict=True):
            unknowns = part.rows if structure.latent else part.columns
            own_start = Start(
                None if x is None else x[unknowns.indices],
                None if y is None else y[part.rows.indices],
            )
            first = part.columns.indices[0] if part.columns.indices.size else 0
            block = A[:, first : first + part.columns.indices.size]
            assignment = Assignment(part, loss, plan, own_start, generic, on_device, threads)
            actors.place(address, block if is_dask_array(block) else to_host(block), assignment)
        return _relay(actors, parts, monitor)
    except WorkerLostError as error:
        error.partial = monitor.last_checked()
        if error.partial is not None:
            error.add_note(
                f"Its .partial is the state at step {error.partial.step}; pass it as warm_start."
            )
        raise
    finally:
        actors.close()


def _relay(actors: Actors, parts: list[Part], monitor: Monitor) -> Termination:
    """Answer one message from every part at a time. They run in step, so all are of one kind."""
    replies: list[Any] = [None] * len(parts)
    while True:
        messages = actors.resume(replies)
        for kind, content in messages:
            if kind == "failed":
                raise content
        (kind,) = {message.kind for message in messages}
        contents = [message.content for message in messages]
        if kind == "add":
            replies = [np.sum(contents, axis=0)] * len(parts)
        elif kind == "swap":
            replies = [
                [(sender, pieces[k]) for sender, pieces in enumerate(contents) if k in pieces]
                for k in range(len(parts))
            ]
        elif kind == "report":
            replies = [monitor.report(_joined(contents, parts))] * len(parts)
        else:
            iterate = _joined([end.iterate for end in contents], parts)
            is_zero = join([end.is_zero for end in contents], [part.blocks for part in parts])
            return Termination(contents[0].status, iterate, is_zero)


def _joined(pieces: list[Iterate], parts: list[Part]) -> Iterate:
    first, rows = pieces[0], [part.rows for part in parts]
    return first._replace(
        x=join([piece.x for piece in pieces], [part.columns for part in parts]),
        dual=join([piece.dual for piece in pieces], rows),
        latent=None if first.latent is None else join([piece.latent for piece in pieces], rows),
    )
