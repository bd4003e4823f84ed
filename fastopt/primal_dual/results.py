"""What the user sees of a run: the callback's states, the progress, the history and the result."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from fastopt._intake import Call
from fastopt._status import SolverStatus
from fastopt.primal_dual.runs import Assessment, Iterate, Termination
from fastopt_kernels.arrays import Array, to_host

_MESSAGES = {
    SolverStatus.CONVERGED: "Converged at step {step}: the error {error:.3g} is within {tol:g}.",
    SolverStatus.OUT_OF_BUDGET: "Not converged in {step} steps: the error {error:.3g} is above "
    "{tol:g}. Raise maxiter, or pass this result as warm_start.",
    SolverStatus.STALLED: "Stalled at step {step}: rounding keeps the error {error:.3g} above "
    "{tol:g}. Either tol is finer than the data allow, or some columns are all but collinear.",
    SolverStatus.STOPPED: "The callback stopped the run at step {step}, with error {error:.3g}.",
    SolverStatus.NON_FINITE: "The objective or its gradient became infinite or NaN. This is the "
    "iterate of step {step}.",
}


@dataclass(frozen=True, eq=False)
class State:
    """The answer after a step, in arrays of its own. `Result` describes the attributes.

    `fun` and `error` cost a gradient, so they are None except at a check.
    """

    step: int
    x: Any
    dual: Any
    latent: Any
    fun: float | None
    error: float | None
    intercept: float = 0.0


class History(NamedTuple):
    """NumPy arrays with an entry for each check, the start included."""

    step: NDArray[np.int64]
    fun: NDArray[np.float64]
    error: NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Result:
    """What `solve` found, or `path` at one strength.

    Attributes:
        x: The p coefficients. After a success of the default method, zeros and ties are exact.
        intercept: The constant that is added to Ax, which is 0 unless it was asked for.
        lam: The penalty's strength.
        dual: The dual variable, with an element for each row of D.
        latent: For `LatentGroupLasso`, the groups' vectors end to end. Otherwise None.
        fun: The objective.
        error: The bound on the relative gap, which was compared with `tol`.
        zero_blocks: The indices, as a NumPy array, of the variables, groups or edges that are
            zero. A first-order method leaves tiny numbers there, and only estimates the set.
        nit: The number of steps that led to `x`.
        success: Whether `error` is within `tol`.
        status: Why the run ended.
        message: The same in words.
        method: The method that ran.
        history: The step, the objective and the error at each check.
    """

    x: Any
    dual: Any = field(repr=False)
    latent: Any = field(repr=False)
    fun: float
    error: float
    zero_blocks: NDArray[np.intp]
    nit: int
    success: bool
    status: SolverStatus
    message: str
    method: str
    history: History = field(repr=False)
    intercept: float = 0.0  # The defaults serve pickles that lack these two.
    lam: float = math.nan


class Monitor:
    """Takes the driver's reports, in the user's process, and gives them the user's array type."""

    def __init__(
        self,
        call: Call,
        dtype: DTypeLike,
        callback: Callable[[State], object] | None,
        advance: Callable[[int], object],
    ) -> None:
        self._call, self._dtype, self._callback, self._advance = call, dtype, callback, advance
        self._step = 0
        self._checked: Iterate | None = None
        self._checks: dict[int, Assessment] = {}

    def report(self, iterate: Iterate) -> bool:
        """Note a step, and say whether the callback wants to stop."""
        self._advance(iterate.step - self._step)
        self._step = iterate.step
        self._record(iterate)
        if self._callback is not None and iterate.step > 0:
            state = self._state(iterate)
            try:
                self._callback(state)
            except StopIteration:
                return True
        return False

    def last_checked(self) -> State | None:
        return None if self._checked is None else self._state(self._checked)

    def result(self, termination: Termination, method: str, tol: float, lam: float) -> Result:
        status, iterate, is_zero = termination
        self._record(iterate)
        state, (fun, _, error) = self._state(iterate), self._checks[iterate.step]
        funs, _, errors = np.array(list(self._checks.values())).T
        return Result(
            x=state.x,
            dual=state.dual,
            latent=state.latent,
            fun=fun,
            error=error,
            zero_blocks=to_host(is_zero).nonzero()[0],
            nit=state.step,
            success=bool(status),
            status=status,
            message=_MESSAGES[status].format(step=state.step, error=error, tol=tol),
            method=method,
            history=History(np.array(list(self._checks)), funs, errors),
            intercept=state.intercept,
            lam=lam,
        )

    def _record(self, iterate: Iterate) -> None:
        if iterate.assessment is not None:
            self._checked = iterate
            self._checks[iterate.step] = iterate.assessment

    def _state(self, iterate: Iterate) -> State:
        step, x, dual, latent, assessment, intercept = iterate
        fun, error = (None, None) if assessment is None else (assessment.fun, assessment.error)
        latent = None if latent is None else self._copy(latent)
        return State(step, self._copy(x), self._copy(dual), latent, fun, error, intercept)

    def _copy(self, array: Array) -> Any:
        return self._call.result(self._call.xp.asarray(array).astype(self._dtype))
