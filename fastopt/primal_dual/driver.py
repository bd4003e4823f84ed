"""The one loop that runs every method, on a whole problem or on a site's part of one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fastopt._status import SolverStatus
from fastopt.primal_dual.methods.protocol import Method
from fastopt.primal_dual.problem import Assessment, Problem
from fastopt_kernels.arrays import Array


@dataclass(frozen=True)
class Plan:
    """How to run.

    Attributes:
        report_every_step: Report between checks too, for a callback.
    """

    method: Method
    tol: float
    maxiter: int
    check_every: int
    report_every_step: bool


class Snapshot(NamedTuple):
    """The answer after a step. Only a check has an assessment."""

    step: int
    x: Array
    dual: Array
    latent: Array | None
    assessment: Assessment | None


class Outcome(NamedTuple):
    """How a run ended. `is_zero` has a flag for each block."""

    status: SolverStatus
    snapshot: Snapshot
    is_zero: Array


def drive(
    problem: Problem,
    plan: Plan,
    x0: Array | None,
    y0: Array | None,
    report: Callable[[Snapshot], bool],
) -> Outcome:
    """Iterate from host arrays, or zeros, until the stopping rule holds or `report` returns True.

    The start is checked too, so a warm start that is good enough takes no step.
    """
    xp = problem.site.xp
    x = problem.origin if x0 is None or problem.trivial else xp.asarray(x0)
    y = xp.zeros(len(problem.D.rows.indices))
    if y0 is not None and not problem.trivial:
        y = problem.ascend(y, xp.asarray(y0), 1.0)  # It may come from a problem with larger balls.
    iterates = plan.method.start(problem, x, y, plan.maxiter)

    step, stopped = 0, False
    checked = _snapshot(problem, step, x, y, problem.assess(x, y))
    while True:
        due = step % plan.check_every == 0 or step == plan.maxiter
        if not due and plan.report_every_step:
            stopped = report(_snapshot(problem, step, x, y, None))
        if due or stopped:
            assessment = problem.assess(x, y)
            if not math.isfinite(assessment.fun + assessment.bound):
                return _outcome(problem, SolverStatus.NON_FINITE, checked)
            checked = _snapshot(problem, step, x, y, assessment)
            stopped = stopped or report(checked)
            if assessment.error <= plan.tol:
                return _outcome(problem, SolverStatus.CONVERGED, checked)
            if stopped:
                return _outcome(problem, SolverStatus.STOPPED, checked)
            if step == plan.maxiter:
                return _outcome(problem, SolverStatus.OUT_OF_BUDGET, checked)
        x, y = next(iterates)
        step += 1


def _snapshot(
    problem: Problem, step: int, unknown: Array, y: Array, assessment: Assessment | None
) -> Snapshot:
    if problem.selector is None:
        return Snapshot(step, unknown, y, None, assessment)
    return Snapshot(step, problem.selector.adjoint(unknown), y, unknown, assessment)


def _outcome(problem: Problem, status: SolverStatus, snapshot: Snapshot) -> Outcome:
    unknown = snapshot.x if snapshot.latent is None else snapshot.latent
    assert snapshot.assessment is not None
    is_zero = problem.zero_blocks(unknown, snapshot.dual, snapshot.assessment.error)
    return Outcome(status, snapshot, is_zero)
