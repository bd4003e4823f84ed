"""What every method is given, what it reports on the way, and how it ends."""

from dataclasses import dataclass
from typing import NamedTuple

from fastopt._status import SolverStatus
from fastopt_kernels.arrays import Array


@dataclass(frozen=True)
class RunOptions:
    """How to run.

    Attributes:
        report_every_step: Report between checks too, for a callback.
    """

    tol: float
    maxiter: int
    check_every: int
    report_every_step: bool


class Start(NamedTuple):
    """Where to start, on the host. None leaves the choice to the method."""

    unknown: Array | None = None
    dual: Array | None = None
    intercept: float | None = None


class Assessment(NamedTuple):
    """How good a point is.

    Attributes:
        fun: F(x).
        bound: What the method can say of F(x) − F*.
        error: The relative error that is compared with `tol`.
    """

    fun: float
    bound: float
    error: float


class Iterate(NamedTuple):
    """The answer after a step. Only a check has an assessment."""

    step: int
    x: Array
    dual: Array
    latent: Array | None
    assessment: Assessment | None
    intercept: float = 0.0


class Termination(NamedTuple):
    """How a run ended. `is_zero` has a flag for each block."""

    status: SolverStatus
    iterate: Iterate
    is_zero: Array
