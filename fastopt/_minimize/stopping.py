"""The loop of `minimize`: when it stops, and what it then says."""

from collections.abc import Callable

from fastopt._minimize.descent import Descent
from fastopt._minimize.line_search import Failure
from fastopt._minimize.objective import OutOfEvaluations
from fastopt._minimize.search_line import SearchLine
from fastopt._status import SolverStatus

_STUCK = (SolverStatus.STALLED, SolverStatus.NON_FINITE)


def run_until_stopped(
    descent: Descent,
    line: SearchLine,
    after_iteration: Callable[[], None],
    gtol: float,
    maxiter: int,
) -> tuple[SolverStatus, str]:
    """Iterate a run that has been started, and give its status and message.

    A variable that is merely near a bound does not count as held, so active ones end exactly on
    theirs, whatever the units. Only a run that can get no further is judged as SciPy judges all,
    by max|clip(x - g) - x|: the objective may have no value on the bound itself.
    """
    status, reason = _iterate(descent, line, after_iteration, gtol, maxiter)
    size, box = descent.gradient_size, descent.box
    if status in _STUCK and box is not None and descent.is_finite:
        clipped_size = box.clipped_gradient_size(descent.x, descent.gradient)
        if clipped_size <= gtol:
            status, reason, size = SolverStatus.CONVERGED, "converged beside a bound", clipped_size
    measure = "max|g|" if box is None else "max|projected g|"
    return status, f"{reason} ({measure} = {size:.3g}, gtol = {gtol:.3g})"


def _iterate(
    descent: Descent,
    line: SearchLine,
    after_iteration: Callable[[], None],
    gtol: float,
    maxiter: int,
) -> tuple[SolverStatus, str]:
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
        if failure is Failure.NON_FINITE:
            return SolverStatus.NON_FINITE, (
                "every step downhill gives an infinite or NaN result: the objective may be "
                "unbounded below, or lowest at the edge of its domain"
            )
        if failure is Failure.NO_DECREASE:
            return SolverStatus.STALLED, (
                "the line search found no lower point: the gradient may be wrong or discontinuous, "
                f"or gtol too small for this objective in {descent.x.dtype}"
            )
        try:
            after_iteration()
        except StopIteration:
            return SolverStatus.STOPPED, "`callback` raised `StopIteration`"
    return SolverStatus.CONVERGED, "converged"
