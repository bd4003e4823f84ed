"""Why a solver stopped."""

from enum import Enum


class SolverStatus(Enum):
    """How `minimize` or `primal_dual.solve` ended. Only `CONVERGED` is a success, or true.

    Attributes:
        CONVERGED: The stopping rule was met.
        STALLED: No further progress could be made, but the stopping rule was not met.
        NON_FINITE: A value or a gradient was infinite or NaN.
        OUT_OF_BUDGET: The iterations or the evaluations ran out.
        STOPPED: The callback raised `StopIteration`.
    """

    CONVERGED = "converged"
    STALLED = "stalled"
    NON_FINITE = "non_finite"
    OUT_OF_BUDGET = "out_of_budget"
    STOPPED = "stopped"

    def __bool__(self) -> bool:
        return self is SolverStatus.CONVERGED
