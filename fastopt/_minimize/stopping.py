"""The loop of `minimize`: when it stops, and what it then says."""

from collections.abc import Callable

from fastopt._minimize.descent import Descent
from fastopt._minimize.line_search import Failure
from fastopt._minimize.objective import OutOfEvaluations
from fastopt._minimize.search_line import SearchLine
from fastopt._status import SolverStatus


def run_until_stopped(
    descent: Descent,
    line: SearchLine,
    after_iteration: Callable[[], object] | None,
    gtol: float,
    maxiter: int,
) -> tuple[SolverStatus, str]:
    """Iterate a run that has been started, and give its status and the reason for it."""
    if not descent.is_finite:
        return SolverStatus.NON_FINITE, "the value or the gradient at x0 is infinite or NaN"
    while descent.gradient_size > gtol:
        if descent.is_wandering:
            return SolverStatus.STALLED, (
                "neither the value nor the gradient is getting smaller: gtol may be too small for "
                f"this objective in {descent.x.dtype}"
            )
        if descent.nit >= maxiter:
            return SolverStatus.OUT_OF_BUDGET, f"reached maxiter = {maxiter} iterations"
        try:
            failure = descent.iterate(line)
        except OutOfEvaluations as error:
            return SolverStatus.OUT_OF_BUDGET, str(error)
        if failure is not None:
            return _explained(failure, descent)
        try:
            if after_iteration is not None:
                after_iteration()
        except StopIteration:
            return SolverStatus.STOPPED, "`callback` raised `StopIteration`"
    if line.open_bounds and line.open_bounds.remaining_fall(descent.x, descent.gradient) > gtol:
        return SolverStatus.NON_FINITE, (
            f"the value still falls steeply at the last {descent.x.dtype} before a bound on which "
            "it is undefined: the objective may be unbounded below"
        )
    return SolverStatus.CONVERGED, "converged"


def _explained(failure: Failure, descent: Descent) -> tuple[SolverStatus, str]:
    if failure is Failure.NON_FINITE:
        return SolverStatus.NON_FINITE, (
            "every step downhill gives an infinite or NaN result: the objective may be "
            "unbounded below, or lowest at the edge of its domain"
        )
    return SolverStatus.STALLED, (
        "the line search found no lower point: the gradient may be wrong or discontinuous, "
        f"or gtol too small for this objective in {descent.x.dtype}"
    )
