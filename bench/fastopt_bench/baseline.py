"""Another checkout's fastopt as a contender, to show what a change has cost.

Two versions of a package cannot share a process. So a child process builds the same case on the
other checkout, and takes a turn whenever it is asked.
"""

import multiprocessing
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fastopt_bench.machine import settle_allocator
from fastopt_bench.registry import BASELINE, Operation, Report, Rival, Trial, load_family


def baseline(
    checkout: Path, operation: Operation, arguments: dict[str, object], seconds: float
) -> Rival:
    """The operation's own contender, on that checkout. A turn is filled for so many seconds."""

    def prepare() -> Trial:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        case = operation.family, operation.name, arguments
        child = context.Process(target=_serve, args=(theirs, checkout, case, seconds))
        child.start()
        theirs.close()

        def take_turn() -> Report:
            ours.send(True)
            answer: Report | str = ours.recv()
            if isinstance(answer, str):
                raise RuntimeError(f"the baseline failed:\n{answer}")
            return answer

        def close() -> None:
            ours.close()
            child.join()

        return Trial(take_turn, close=close)

    return Rival(BASELINE, prepare)


def _serve(parent: Connection, checkout: Path, case: tuple[str, str, Any], seconds: float) -> None:
    family, name, arguments = case
    sys.path[:0] = [str(checkout), str(checkout / "kernels")]
    # A spawned child runs its parent's script, and that of `fastopt` imports our own version.
    for module in list(sys.modules):
        if module.partition(".")[0] in ("fastopt", "fastopt_kernels"):
            del sys.modules[module]
    from fastopt_bench.clocks import clock_for
    from fastopt_bench.timing import Contender

    settle_allocator()
    clock, contender = clock_for(str(arguments.get("device", "cpu"))), None
    try:
        while parent.recv():
            if contender is None:
                contest = getattr(load_family(family), name).build(**arguments)
                contender = Contender(contest.ours(), clock)
            contender.take_turn(seconds)
            clock.settle()
            figures = contender.report.figures if contender.report else {}
            parent.send(Report(contender.turns[-1], figures))
    except (EOFError, KeyboardInterrupt):  # Ctrl-C reaches the parent too, which reports it.
        pass
    except Exception:
        parent.send(traceback.format_exc())
    finally:
        if contender is not None and contender.trial.close is not None:
            contender.trial.close()
