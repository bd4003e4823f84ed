"""The actor that keeps one part of a problem on a Dask worker."""

import threading
import weakref
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

import numpy as np

from fastopt._workers.errors import portable
from fastopt.primal_dual import intake
from fastopt.primal_dual.context import Context
from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.methods.driver import drive
from fastopt.primal_dual.methods.problem import SaddleProblem
from fastopt.primal_dual.methods.protocol import PrimalDualMethod
from fastopt.primal_dual.partition.layout import Part
from fastopt.primal_dual.partition.operators import ColumnBlock, coupling_for
from fastopt.primal_dual.partition.placement import Placement
from fastopt.primal_dual.runs import Iterate, RunOptions, Start, Termination
from fastopt_kernels.arrays import Array, to_host

Kind = Literal["add", "swap", "report", "done", "failed"]
_CLOSED = object()


class Message(NamedTuple):
    """What a part wants of the others, or how it ended. Its arrays are on the host."""

    kind: Kind
    content: Any


@dataclass(frozen=True)
class Assignment:
    """All that a worker needs besides its columns of A.

    Attributes:
        intercept: The whole problem's last variable is the intercept.
    """

    part: Part
    loss: Loss
    intercept: bool
    method: PrimalDualMethod
    plan: RunOptions
    start: Start
    placement: Placement


class PartActor:
    """Runs the driver in a thread, which pauses at each message until `resume` brings the reply.

    The thread is what lets the iterations be ordinary code, unaware of the network.
    """

    def __init__(self, block: Any, assignment: Assignment) -> None:
        self._channel = _Channel()
        own = assignment.placement.adopted(block)
        self._thread = threading.Thread(
            target=_run, args=(own, assignment, self._channel), name="fastopt-part", daemon=True
        )
        # Dask drops the actor when the solve ends or its client goes, and that ends the thread.
        weakref.finalize(self, self._channel.replies.put, _CLOSED)

    def resume(self, reply: Any) -> Message:
        """Answer the last message, if there was one, and work until the next."""
        if self._thread.ident is None:
            self._thread.start()
        else:
            self._channel.replies.put(reply)
        return self._channel.messages.get()


class _ChannelClosedError(Exception):
    pass


class _Channel:
    """The thread's way to the coordinator."""

    def __init__(self) -> None:
        self.messages: SimpleQueue[Message] = SimpleQueue()
        self.replies: SimpleQueue[Any] = SimpleQueue()

    def add_up(self, array: Array) -> Array:
        return np.array(self._ask("add", array))  # Copied, to be aligned.

    def swap(self, pieces: dict[int, Array]) -> dict[int, Array]:
        return dict(self._ask("swap", pieces))

    def report(self, iterate: Iterate) -> bool:
        return bool(self._ask("report", _on_host(iterate)))

    def _ask(self, kind: Kind, content: Any) -> Any:
        self.messages.put(Message(kind, content))
        reply = self.replies.get()
        if reply is _CLOSED:
            raise _ChannelClosedError
        return reply


def _run(block: Any, assignment: Assignment, channel: _Channel) -> None:
    try:
        channel.messages.put(Message("done", _solve_part(block, assignment, channel)))
    except _ChannelClosedError:
        pass
    except BaseException as error:  # Whatever it is, the coordinator must not be left waiting.
        channel.messages.put(Message("failed", portable(error)))


def _solve_part(block: Any, assignment: Assignment, channel: _Channel) -> Termination:
    part = assignment.part
    with assignment.placement.call(block) as call:
        context, block = Context.of(call, channel.add_up), intake.read_matrix(call, block)
        design = ColumnBlock(intake.design_for(context, block, part.columns, assignment.intercept))
        coupling = coupling_for(context, part, channel.swap)
        problem = SaddleProblem(design, assignment.loss, coupling, part.structure)
        status, iterate, is_zero = drive(
            problem, assignment.method, assignment.plan, assignment.start, channel.report
        )
        return Termination(status, _on_host(iterate), to_host(is_zero))


def _on_host(iterate: Iterate) -> Iterate:
    return iterate._replace(
        x=to_host(iterate.x), dual=to_host(iterate.dual), latent=to_host(iterate.latent)
    )
