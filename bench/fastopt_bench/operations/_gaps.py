"""Solvers race to the same relative gap: how far the objective is above its minimum."""

import time
from collections.abc import Callable
from typing import Any

from fastopt_bench.registry import Report, Trial
from fastopt_bench.targets import AtMost

GAP = 1e-6
WITHIN_GAP = AtMost("gap", GAP)


def judged(solve: Callable[[], Any], gap: Callable[[Any], float], **figures: float) -> Trial:
    """A solver whose answer's gap is reported, off the clock, after these figures."""

    def run() -> Report:
        start = time.perf_counter()
        answer = solve()
        seconds = time.perf_counter() - start
        if "gap" not in figures:  # Once, or its product would leave BLAS's threads spinning.
            figures["gap"] = gap(answer)
        return Report(seconds, figures)

    return Trial(run)
