"""The user's side of a partitioned solve: it places the parts, then relays their messages."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt._workers.actors import Actors
from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.methods.protocol import PrimalDualMethod
from fastopt.primal_dual.partition.layout import Part, join, split
from fastopt.primal_dual.partition.placement import Placement, block_of
from fastopt.primal_dual.partition.worker import Assignment, PartActor
from fastopt.primal_dual.penalties import PenaltyStructure
from fastopt.primal_dual.runs import Iterate, RunOptions, Start, Termination


def solve_partitioned(
    client: Any,
    A: Any,
    loss: Loss,
    structure: PenaltyStructure,
    method: PrimalDualMethod,
    plan: RunOptions,
    start: Start,
    report: Callable[[Iterate], bool],
    *,
    intercept: bool,
    on_device: bool,
) -> Termination:
    """Run `drive` with one part on each of the client's workers."""
    actors = Actors(client, PartActor)
    parts = split(structure, A.shape[1] + intercept, len(actors.threads))
    x, y = start.unknown, start.dual
    try:
        for (address, threads), part in zip(actors.threads.items(), parts, strict=True):
            unknowns = part.rows if structure.latent else part.columns
            own_start = Start(
                None if x is None else x[unknowns.indices],
                None if y is None else y[part.rows.indices],
            )
            placement = Placement.like_here(threads, on_device)
            assignment = Assignment(part, loss, intercept, method, plan, own_start, placement)
            actors.place(address, block_of(A, part.columns), assignment)
        return _relay(actors, parts, report)
    finally:
        actors.close()


def _relay(actors: Actors, parts: list[Part], report: Callable[[Iterate], bool]) -> Termination:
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
            replies = [report(_joined(contents, parts))] * len(parts)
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
