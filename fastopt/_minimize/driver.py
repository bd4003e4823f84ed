"""Unconstrained minimisation by L-BFGS or BFGS: the arguments, and when to stop."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fastopt import _checks
from fastopt._intake import Call
from fastopt._minimize.dense import SelfScalingInverse
from fastopt._minimize.descent import Descent
from fastopt._minimize.line_search import Failure
from fastopt._minimize.objective import Objective, OutOfEvaluations
from fastopt._minimize.search_line import SearchLine
from fastopt._state.fields import SavedFields
from fastopt._status import SolverStatus
from fastopt.quasi_newton.limited import LimitedInverse

_KIND = "minimize"
_DEFAULT_MEMORY = 10


@dataclass(frozen=True, eq=False)
class MinimizeState:
    """What a callback is given after each iteration. The arrays are copies.

    Attributes:
        step: How many iterations are finished.
        x: The current point.
        fun: The objective there.
        jac: Its gradient.
        nfev: How many times the objective has been called.
    """

    step: int
    x: Any
    fun: float
    jac: Any
    nfev: int


@dataclass(frozen=True, eq=False)
class MinimizeResult:
    """Where `minimize` stopped, and why.

    Attributes:
        x: The last accepted point, of the kind, shape and dtype of `x0`.
        fun: The objective there.
        jac: Its gradient.
        nit: The number of iterations, those before a resumption included.
        nfev: The number of calls of the objective, likewise.
        success: Whether max|jac| <= gtol was reached.
        status: Why the run ended.
        message: The same in words.
    """

    x: Any
    fun: float
    jac: Any
    nit: int
    nfev: int
    success: bool
    status: SolverStatus
    message: str
    _descent: Descent = field(repr=False)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the run needs to go on, for `save_state` and `resume=`."""
        return {"kind": _KIND, "nfev": self.nfev, **self._descent.state_dict()}


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    *,
    jac: bool | Callable[..., Any],
    method: Literal["lbfgs", "bfgs"] = "lbfgs",
    args: tuple[Any, ...] = (),
    gtol: float = 1e-5,
    maxiter: int = 15000,
    maxfun: int | None = None,
    maxls: int = 20,
    memory: int | None = None,
    callback: Callable[[MinimizeState], object] | None = None,
    resume: MinimizeResult | Mapping[str, Any] | None = None,
    bounds: None = None,
    constraints: tuple[()] | None = None,
) -> MinimizeResult:
    """Find a local minimum of a smooth function, from its values and gradients.

    Each iteration takes x ← x - t·H·g, with a step t that meets the strong Wolfe conditions, and
    then gives the changes in x and g to the inverse Hessian H. If the search fails, H is dropped
    for one steepest-descent step. See Nocedal and Wright, *Numerical Optimization*, chapters 6-7.

    Unlike SciPy's L-BFGS-B there is no `ftol`: a small change in the value is never a success.

    Args:
        fun: Called as `fun(x, *args)`, with a new array of the kind and shape of `x0`. Outside its
            domain it may give an infinite or NaN value: the search then backs off.
        x0: The start: a NumPy or CuPy array, a tensor or a list, of any shape. It is not changed.
            The run is in float32 if `x0` is, and otherwise in float64.
        jac: True if `fun` returns (value, gradient), or a function `jac(x, *args)`.
        method: "lbfgs" keeps `memory` pairs of vectors. "bfgs" keeps an n × n matrix.
        args: Further arguments for `fun` and `jac`.
        gtol: The run has converged when max|g| <= gtol.
        maxiter: The most iterations, those before a resumption included.
        maxfun: The most calls of `fun`, likewise. By default there is no limit.
        maxls: The most trial steps in one line search.
        memory: The number of pairs for "lbfgs": by default 10, or that of the run resumed.
        callback: Called after each iteration with `step`, `x`, `fun`, `jac` and `nfev` as the
            attributes of one object. It may raise `StopIteration` to end the run.
        resume: An earlier result, or its `state_dict()`. The run goes on from there, and if the
            objective is the same, with the bits of a run that never stopped. One call of `fun`,
            outside `nfev` and `maxfun`, measures that point anew. `x0` then gives only the kind,
            device, shape and dtype.
        bounds: Refused: these methods are unconstrained.
        constraints: Refused likewise.

    Returns:
        A result with `x`, `fun`, `jac`, `nit`, `nfev`, `success`, `status` and `message`.

    Example:
        >>> import fastopt
        >>> from scipy.optimize import rosen, rosen_der
        >>> result = fastopt.minimize(rosen, [-1.2, 1.0], jac=rosen_der)
        >>> result.status, result.x.round(4)
        (<SolverStatus.CONVERGED: 'converged'>, array([1., 1.]))
    """
    _refuse_constraints(bounds, constraints)
    _checks.choice("method", method, ("lbfgs", "bfgs"))
    gtol = _checks.number("gtol", gtol, at_least=0)
    maxiter = _checks.count("maxiter", maxiter, at_least=0)
    maxls = _checks.count("maxls", maxls)
    if maxfun is not None:
        maxfun = _checks.count("maxfun", maxfun)
    if memory is not None:
        if method == "bfgs":
            raise ValueError("memory is for method='lbfgs'; method='bfgs' keeps a dense matrix")
        memory = _checks.count("memory", memory)
    if callback is not None:
        _checks.function("callback", callback)
    objective = Objective(fun, jac, args, x0)
    saved = None
    if resume is not None:
        saved, memory = _saved_run(resume, method, memory)

    with Call(x0=x0) as call:
        start = call.read("x0", x0)
        if start.size == 0:
            raise ValueError(f"x0 has shape {start.shape}; it must have at least one element")
        if method == "bfgs":
            descent = Descent(start, SelfScalingInverse(call.xp, start.size, start.dtype))
        else:
            memory = memory or _DEFAULT_MEMORY
            descent = Descent(start, LimitedInverse(call.xp, start.size, memory, start.dtype))
        if saved is not None:
            descent.load(saved)
        elif not call.xp.isfinite(start).all():
            raise ValueError("x0 has an infinite or NaN entry; it must be finite")
        line = SearchLine(objective, descent.x, descent.gradient, start.shape, maxls)
        descent.start(line)
        objective.budget = maxfun
        if saved is not None:  # The call that measured the saved point does not count.
            objective.nfev = saved.count("nfev")

        def current() -> MinimizeState:
            x = call.result(descent.x.reshape(start.shape).copy())
            gradient = call.result(descent.gradient.reshape(start.shape).copy())
            return MinimizeState(descent.nit, x, descent.value, gradient, objective.nfev)

        def after_iteration() -> None:
            if callback is not None:
                callback(current())

        status, reason = _run(descent, line, after_iteration, gtol, maxiter)
        last = current()
    message = f"{reason} (max|g| = {descent.gradient_size:.3g}, gtol = {gtol:.3g})"
    return MinimizeResult(
        last.x, last.fun, last.jac, last.step, last.nfev, bool(status), status, message, descent
    )


def _run(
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
            return SolverStatus.STOPPED, "the callback raised StopIteration"
    return SolverStatus.CONVERGED, "converged"


def _saved_run(resume: object, method: str, memory: int | None) -> tuple[SavedFields, int | None]:
    """The state to go on from, and its memory. Both must agree with the arguments."""
    state = resume.state_dict() if isinstance(resume, MinimizeResult) else resume
    saved = SavedFields(state, _KIND, "resume")
    if saved["method"] != method:
        raise ValueError(
            f"resume comes from method={saved['method']!r}, but method is {method!r}; "
            "they must agree"
        )
    if method == "bfgs":
        return saved, None
    saved_memory = saved.section("curvature").count("memory", at_least=1)
    if memory not in (None, saved_memory):
        raise ValueError(
            f"resume comes from memory={saved_memory}, but memory is {memory}; they must agree"
        )
    return saved, saved_memory


def _refuse_constraints(bounds: object, constraints: object) -> None:
    if bounds is not None:
        raise ValueError(
            "bounds are not supported: these methods are unconstrained. Use SciPy's L-BFGS-B"
        )
    if constraints is not None and not (isinstance(constraints, (tuple, list)) and not constraints):
        raise ValueError(
            "constraints are not supported: these methods are unconstrained. Use SciPy's SLSQP"
        )
