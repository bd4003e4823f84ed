"""The actor that keeps one part of a problem on a Dask worker."""

from __future__ import annotations

import pickle
import threading
import traceback
import weakref
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

import numpy as np

from fastopt._backend import use_backend
from fastopt._intake import Call
from fastopt.primal_dual import intake
from fastopt.primal_dual.driver import Outcome, Plan, Snapshot, drive
from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.partition.layout import Part
from fastopt.primal_dual.partition.operators import ColumnBlock, coupling_for
from fastopt.primal_dual.problem import Problem
from fastopt.primal_dual.site import Site
from fastopt_kernels.arrays import Array, device_module, to_host
from fastopt_kernels.cores import at_most_threads

Kind = Literal["add", "swap", "report", "done", "failed"]
_HANG_UP = object()


class Message(NamedTuple):
    """What a part wants of the others, or how it ended. Its arrays are on the host."""

    kind: Kind
    content: Any


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs besides its columns of A.

    Attributes:
        generic: The user asked for the generic back end.
        on_device: The user's A was on a card, so the block, which came by the host, goes on one.
        threads: How many Dask gives this worker.
    """

    part: Part
    loss: Loss
    plan: Plan
    start: tuple[Array | None, Array | None]
    generic: bool
    on_device: bool
    threads: int


class PartActor:
    """Runs the driver in a thread, which pauses at each message until `resume` brings the reply.

    The thread is what lets the iterations be ordinary code, unaware of the network.
    """

    def __init__(self, block: Any, assignment: Assignment) -> None:
        self._line = _Line()
        # An array that came over the network may be unaligned, which slows BLAS several times.
        upload = assignment.on_device and not intake.is_sparse(block)
        own = device_module().asarray(block) if upload else block.copy()
        self._thread = threading.Thread(
            target=_run, args=(own, assignment, self._line), name="fastopt-part", daemon=True
        )
        # Dask drops the actor when the solve ends or its client goes, and that ends the thread.
        weakref.finalize(self, self._line.replies.put, _HANG_UP)

    def resume(self, reply: Any) -> Message:
        """Answer the last message, if there was one, and work until the next."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._line.replies.put(reply)
        return self._line.messages.get()


class _HungUpError(Exception):
    pass


class _Line:
    """The thread's way to the coordinator."""

    def __init__(self) -> None:
        self.messages: SimpleQueue[Message] = SimpleQueue()
        self.replies: SimpleQueue[Any] = SimpleQueue()

    def add_up(self, array: Array) -> Array:
        return np.array(self._ask("add", array))  # Copied, to be aligned.

    def swap(self, parcels: dict[int, Array]) -> dict[int, Array]:
        return dict(self._ask("swap", parcels))

    def report(self, snapshot: Snapshot) -> bool:
        return bool(self._ask("report", _on_host(snapshot)))

    def _ask(self, kind: Kind, content: Any) -> Any:
        self.messages.put(Message(kind, content))
        reply = self.replies.get()
        if reply is _HANG_UP:
            raise _HungUpError
        return reply


def _run(block: Any, assignment: Assignment, line: _Line) -> None:
    try:
        with use_backend("generic" if assignment.generic else "auto"), np.errstate(all="ignore"):
            line.messages.put(Message("done", _solve_part(block, assignment, line)))
    except _HungUpError:
        pass
    except BaseException as error:  # Whatever it is, the coordinator must not be left waiting.
        line.messages.put(Message("failed", _portable(error)))


def _portable(error: BaseException) -> BaseException:
    """The error in a form that survives the network, with the traceback that would be lost."""
    where = "".join(traceback.format_tb(error.__traceback__))
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(f"Raised on a Dask worker:\n{where}")
    return error


def _solve_part(block: Any, assignment: Assignment, line: _Line) -> Outcome:
    part = assignment.part
    leader = device_module().empty(0) if assignment.on_device else intake.leader(block)
    with Call(A=leader) as call, at_most_threads(assignment.threads):
        site = Site.of(call, line.add_up)
        design = ColumnBlock(intake.design_for(site, intake.read_matrix(call, block), part.columns))
        coupling = coupling_for(site, part, line.swap)
        problem = Problem(design, assignment.loss, coupling, part.structure)
        status, snapshot, is_zero = drive(problem, assignment.plan, *assignment.start, line.report)
        return Outcome(status, _on_host(snapshot), to_host(is_zero))


def _on_host(snapshot: Snapshot) -> Snapshot:
    return snapshot._replace(
        x=to_host(snapshot.x), dual=to_host(snapshot.dual), latent=to_host(snapshot.latent)
    )
