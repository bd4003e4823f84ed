"""The loop of `minimize`: when it stops, and what it then says."""

import math
from collections.abc import Callable

import numpy as np

from fastopt._minimize.box import Box
from fastopt._minimize.descent import Descent
from fastopt._minimize.line_search import Failure
from fastopt._minimize.objective import OutOfEvaluations
from fastopt._minimize.search_line import SearchLine
from fastopt._status import SolverStatus

_STUCK = (SolverStatus.STALLED, SolverStatus.NON_FINITE)


def run_until_stopped(
    descent: Descent,
    line: SearchLine,
    after_iteration: Callable[[], object] | None,
    gtol: float,
    maxiter: int,
) -> tuple[SolverStatus, str]:
    """Iterate a run that has been started, and give its status and message."""
    status, reason = _iterate(descent, line, after_iteration, gtol, maxiter)
    size, box = descent.gradient_size, descent.box
    if status in _STUCK and box is not None and _is_as_near_as_can_be(descent, box, line, gtol):
        return SolverStatus.CONVERGED, (
            f"converged beside a bound on which the objective is undefined (gtol = {gtol:.3g})"
        )
    measure = "max|g|" if box is None else "max|projected g|"
    return status, f"{reason} ({measure} = {size:.3g}, gtol = {gtol:.3g})"


def _is_as_near_as_can_be(descent: Descent, box: Box, line: SearchLine, gtol: float) -> bool:
    """Whether all that a stuck run lacks is a negligible step to a bound that has no finite result.

    SciPy judges every run by the length of that step, max|clip(x - g) - x|, and so finds a minimum
    anywhere in a narrow box. The step must also promise no gain, or log x would have one beside 0.
    """
    x, gradient = descent.x, descent.gradient
    with np.errstate(all="ignore"):
        step = box.clipped_gradient(x, gradient)
        is_negligible = abs(step).max() <= gtol and (step * gradient).max() <= gtol
        on_bound = (x - gradient).clip(*box)
    if not (descent.is_finite and is_negligible):
        return False
    try:
        value, gradient = line.objective(on_bound)
    except OutOfEvaluations:
        return False
    return not (math.isfinite(value) and math.isfinite(line.size_of(gradient)))


def _iterate(
    descent: Descent,
    line: SearchLine,
    after_iteration: Callable[[], object] | None,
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
        if failure is not None:
            return _explained(failure, descent)
        try:
            if after_iteration is not None:
                after_iteration()
        except StopIteration:
            return SolverStatus.STOPPED, "`callback` raised `StopIteration`"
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
