"""The one loop that runs every first-order method, on a problem or on a worker's part of one."""

import math
from collections.abc import Callable

from fastopt._status import SolverStatus
from fastopt.primal_dual.methods.problem import SaddleProblem
from fastopt.primal_dual.methods.protocol import PrimalDualMethod
from fastopt.primal_dual.runs import Assessment, Iterate, RunOptions, Start, Termination
from fastopt_kernels.arrays import Array


def drive(
    problem: SaddleProblem,
    method: PrimalDualMethod,
    plan: RunOptions,
    start: Start,
    report: Callable[[Iterate], bool],
) -> Termination:
    """Iterate until the stopping rule holds or `report` returns True.

    The start is checked too, so a warm start that is good enough takes no step.
    """
    xp, x0, y0 = problem.context.xp, start.unknown, start.dual
    x = problem.origin if x0 is None or problem.trivial else xp.asarray(x0)
    y = xp.zeros(len(problem.D.rows.indices))
    if y0 is not None and not problem.trivial:
        y = problem.ascend(y, xp.asarray(y0), 1.0)  # It may come from a problem with larger balls.
    iterates = method.start(problem, x, y, plan.maxiter)

    step, stopped = 0, False
    checked = _iterate(problem, step, x, y, problem.assess(x, y))
    while True:
        due = step % plan.check_every == 0 or step == plan.maxiter
        if not due and plan.report_every_step:
            stopped = report(_iterate(problem, step, x, y, None))
        if due or stopped:
            assessment = problem.assess(x, y)
            if not math.isfinite(assessment.fun + assessment.bound):
                return _termination(problem, SolverStatus.NON_FINITE, checked)
            checked = _iterate(problem, step, x, y, assessment)
            stopped = stopped or report(checked)
            if assessment.error <= plan.tol:
                return _termination(problem, SolverStatus.CONVERGED, checked)
            if stopped:
                return _termination(problem, SolverStatus.STOPPED, checked)
            if step == plan.maxiter:
                return _termination(problem, SolverStatus.OUT_OF_BUDGET, checked)
        x, y = next(iterates)
        step += 1


def _iterate(
    problem: SaddleProblem, step: int, unknown: Array, y: Array, assessment: Assessment | None
) -> Iterate:
    if problem.selector is None:
        return Iterate(step, unknown, y, None, assessment)
    return Iterate(step, problem.selector.adjoint(unknown), y, unknown, assessment)


def _termination(problem: SaddleProblem, status: SolverStatus, iterate: Iterate) -> Termination:
    unknown = iterate.x if iterate.latent is None else iterate.latent
    assert iterate.assessment is not None
    is_zero = problem.zero_blocks(unknown, iterate.dual, iterate.assessment.error)
    return Termination(status, iterate, is_zero)
