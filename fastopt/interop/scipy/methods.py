"""The two methods: SciPy's options become `minimize`'s arguments, and its result SciPy's."""

import contextlib
import dataclasses
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, Literal

import numpy as np
from scipy.optimize import OptimizeResult, OptimizeWarning

from fastopt import _checks
from fastopt._intake import Call, Packing
from fastopt._minimize.box import Bounds, Box, read_box
from fastopt._minimize.driver import MinimizeResult, minimize
from fastopt._status import SolverStatus
from fastopt.interop.scipy.differences import FiniteDifferences
from fastopt.interop.scipy.monitor import Monitor
from fastopt.interop.scipy.pairs import PairsOperator
from fastopt.quasi_newton.limited import LimitedInverse

# The numbers that SciPy's own BFGS gives.
_STATUS_CODES = {
    SolverStatus.CONVERGED: 0,
    SolverStatus.OUT_OF_BUDGET: 1,
    SolverStatus.STALLED: 2,
    SolverStatus.NON_FINITE: 3,
    SolverStatus.STOPPED: 99,
}
_DOUBTFUL = (SolverStatus.CONVERGED, SolverStatus.STALLED)
_CUT_SHORT = (SolverStatus.OUT_OF_BUDGET, SolverStatus.STOPPED)
_PASSED_ON = ("gtol", "maxls", "c1", "c2", "constraints", "history_dtype", "hess_inv0")
_LIMITS = ("maxiter", "maxfun")
_STEPS = ("eps", "finite_diff_rel_step")


def lbfgs(
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    maxcor: int = 10,
    **options: Any,
) -> OptimizeResult:
    """L-BFGS, to pass as `method=` to `scipy.optimize.minimize` in place of "L-BFGS-B".

    It takes that method's bounds and options, and without `jac` it takes finite differences.
    `ftol` applies only if it is given. The result's `hess_inv` is a `LinearOperator` with
    `todense`, `sk` and `yk`. See `fastopt.minimize`.

    Example:
        >>> import fastopt
        >>> from scipy.optimize import minimize, rosen
        >>> box = [(None, 0.5), (0, None)]
        >>> minimize(rosen, [-1.2, 1], bounds=box, method=fastopt.interop.scipy.lbfgs).x.round(4)
        array([0.5 , 0.25])
    """
    return _solve("lbfgs", _checks.count("maxcor", maxcor), fun, x0, args, options)


def bfgs(
    fun: Callable[..., Any], x0: Any, args: tuple[Any, ...] = (), **options: Any
) -> OptimizeResult:
    """Dense BFGS, to pass as `method=` to `scipy.optimize.minimize` in place of "BFGS".

    It takes that method's options, and refuses bounds. The result's `hess_inv` is a matrix.

    Example:
        >>> import fastopt
        >>> from scipy.optimize import minimize, rosen, rosen_der
        >>> minimize(rosen, [-1.2, 1], jac=rosen_der, method=fastopt.interop.scipy.bfgs).x.round(4)
        array([1., 1.])
    """
    return _solve("bfgs", None, fun, x0, args, options)


def _solve(
    method: Literal["lbfgs", "bfgs"],
    memory: int | None,
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...],
    options: dict[str, Any],
) -> OptimizeResult:
    # SciPy passes every argument of its own, and may gain more: None means that it was not given.
    given = {name: value for name, value in options.items() if value is not None}
    x0 = Call().read("x0", x0)
    keywords = {"method": method, "memory": memory, **_keywords(given, x0.size)}
    if "bounds" in given:  # As in SciPy. No float32 need lie between two bounds.
        x0 = x0.astype("float64", copy=False)
    box = read_box(given.pop("bounds", None), Packing("x0", x0))
    if box is None:
        box = Box(*(np.broadcast_to(x0.dtype.type(end), x0.shape) for end in (-np.inf, np.inf)))
    else:
        keywords["bounds"] = Bounds(*box)
    monitor = Monitor(x0.clip(*box), box, given)
    keywords["callback"] = monitor if monitor.is_needed else None
    jac, disp, workers = given.pop("jac", None), given.pop("disp", False), given.pop("workers", 1)
    absolute, relative = (_step(name, given.pop(name, None), x0) for name in _STEPS)
    if given:
        message = f"fastopt's {method} does not use {', '.join(given)}"
        warnings.warn(message, OptimizeWarning, stacklevel=4)

    if jac is True or callable(jac):
        counted = _CountedGradient(jac) if callable(jac) else None
        result = minimize(fun, x0, jac=counted or True, args=args, **keywords)
        nfev, njev, gradient = result.nfev, counted.calls if counted else result.nfev, result.jac
    else:
        with _mapper(workers) as mapper:
            estimate = FiniteDifferences(fun, args, box, absolute, relative, mapper)
            result = _minimize_by_differences(estimate, x0, keywords)
        nfev, njev = estimate.nfev, estimate.njev
        gradient = np.where(estimate.is_movable, result.jac, np.nan)

    status = SolverStatus.CONVERGED if monitor.reason else result.status
    message = monitor.reason or result.message
    if disp:
        print(f"{message}: fun = {result.fun:g} after {result.nit} iterations")
    return OptimizeResult(
        x=result.x,
        fun=result.fun,
        jac=gradient,
        hess_inv=_hess_inv(result),
        nit=result.nit,
        nfev=nfev,
        njev=njev,
        success=bool(status),
        status=_STATUS_CODES[status],
        message=message,
        **({"allvecs": monitor.points} if monitor.points else {}),
    )


class _CountedGradient:
    def __init__(self, jac: Callable[..., Any]) -> None:
        self._jac, self.calls = jac, 0

    def __call__(self, x: Any, *args: Any) -> Any:
        self.calls += 1
        return np.atleast_1d(self._jac(x, *args))  # SciPy lets one variable have a scalar gradient.


def _minimize_by_differences(
    estimate: FiniteDifferences, x0: Any, keywords: dict[str, Any]
) -> MinimizeResult:
    """Take forward differences, and go on with better ones wherever the run converges or stalls.

    An estimate's error can cancel the gradient far from any minimum, so success is checked too.
    """
    maxfun = _checks.count("maxfun", keywords.pop("maxfun", sys.maxsize))

    def run(spent: int, resume: MinimizeResult | None) -> MinimizeResult:
        budget = spent + (maxfun - estimate.nfev) // estimate.calls_per_gradient
        result = minimize(estimate, x0, jac=True, maxfun=max(budget, 1), resume=resume, **keywords)
        message = result.message.replace(f"maxfun = {max(budget, 1)} ", f"maxfun = {maxfun} ")
        return dataclasses.replace(result, message=message)

    result = run(0, None)
    while result.status in _DOUBTFUL and estimate.refine(result.x, has_stalled=not result.success):
        if estimate.nfev + estimate.calls_per_gradient > maxfun:
            if result.success:
                message = f"reached maxfun = {maxfun} evaluations before confirming the gradient"
                status = SolverStatus.OUT_OF_BUDGET
                return dataclasses.replace(result, success=False, status=status, message=message)
            break
        refined = run(result.nfev - 1, result)  # Its first gradient is outside `minimize`'s budget.
        # At a sharp minimum longer steps give the worse estimate, which leads nowhere.
        if refined.success or refined.fun < result.fun or refined.status in _CUT_SHORT:
            result = refined
    return result


def _hess_inv(result: MinimizeResult) -> Any:
    inverse = result._descent.inverse
    return PairsOperator(inverse) if isinstance(inverse, LimitedInverse) else result.hess_inv


def _keywords(given: dict[str, Any], size: int) -> dict[str, Any]:
    """Take out the options that are arguments of `minimize`."""
    if "tol" in given:
        given.setdefault("gtol", given.pop("tol"))
    keywords = {name: given.pop(name) for name in _PASSED_ON if name in given}
    keywords |= {name: _limit(given.pop(name)) for name in _LIMITS if name in given}
    if "norm" in given:  # Entries this small keep that norm of the gradient within gtol.
        norm = _checks.number("norm", given.pop("norm"), at_least=1, finite=False)
        keywords["gtol"] = _checks.number("gtol", keywords.get("gtol", 1e-5)) / size ** (1 / norm)
    return keywords


def _limit(value: object) -> object:
    """SciPy's methods take a limit that is a float, such as 1e4 or infinity."""
    if isinstance(value, float) and value >= 0:
        return math.ceil(min(value, sys.maxsize))
    return value


def _step(name: str, value: object, x0: Any) -> Any:
    if value is None:
        return None
    step = Call().read(name, value, dtype="float64")
    if step.shape not in ((), (1,), x0.shape) or not np.isfinite(step).all():
        raise ValueError(f"{name} must be a finite number, or one for each variable; got {value!r}")
    return step


@contextlib.contextmanager
def _mapper(workers: Any) -> Iterator[Callable[..., Any]]:
    """SciPy's `workers`: a function like `map`, or a number of processes, with -1 for all cores."""
    if callable(workers) or workers == 1:
        yield workers if callable(workers) else map
    else:
        processes = None if workers == -1 else _checks.count("workers", workers)
        with ProcessPoolExecutor(processes) as pool:
            yield pool.map
