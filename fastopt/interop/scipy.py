"""fastopt's minimisers as methods for `scipy.optimize.minimize`."""

import inspect
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from scipy.optimize import OptimizeResult, OptimizeWarning
from scipy.sparse.linalg import aslinearoperator

from fastopt import _checks
from fastopt._minimize.driver import MinimizeState, minimize
from fastopt._status import SolverStatus
from fastopt.quasi_newton.lbfgs import LBFGS

__all__ = ["bfgs", "lbfgs"]

# The numbers that SciPy's own BFGS gives.
_STATUS_CODES = {
    SolverStatus.CONVERGED: 0,
    SolverStatus.OUT_OF_BUDGET: 1,
    SolverStatus.STALLED: 2,
    SolverStatus.NON_FINITE: 3,
    SolverStatus.STOPPED: 99,
}
_PASSED_ON = ("gtol", "maxls", "bounds", "constraints")
_LIMITS = ("maxiter", "maxfun")


def lbfgs(
    fun: Callable[..., Any],
    x0: Any,
    args: tuple[Any, ...] = (),
    *,
    maxcor: int = 10,
    **options: Any,
) -> OptimizeResult:
    """L-BFGS, to pass as `method=` to `scipy.optimize.minimize`. See `fastopt.minimize`.

    It needs `jac`, and refuses bounds and constraints. Its options are `gtol` (or `tol`),
    `maxiter`, `maxfun`, `maxls`, `maxcor` and `disp`; any other draws a warning, `ftol` included.
    The result's `hess_inv` is a `LinearOperator` with a `todense` method.

    Example:
        >>> import fastopt
        >>> from scipy.optimize import minimize, rosen, rosen_der
        >>> minimize(rosen, [-1.2, 1], jac=rosen_der, method=fastopt.interop.scipy.lbfgs).x.round(4)
        array([1., 1.])
    """
    result = _solve("lbfgs", _checks.count("maxcor", maxcor), fun, x0, args, options)
    operator = LBFGS._wrapping(result.hess_inv)
    result.hess_inv = aslinearoperator(operator)
    result.hess_inv.todense = operator.todense
    return result


def bfgs(
    fun: Callable[..., Any], x0: Any, args: tuple[Any, ...] = (), **options: Any
) -> OptimizeResult:
    """Dense BFGS, to pass as `method=` to `scipy.optimize.minimize`.

    It is as `lbfgs`, but has no `maxcor`, and the result's `hess_inv` is a matrix.

    Example:
        >>> import fastopt
        >>> from scipy.optimize import minimize, rosen, rosen_der
        >>> minimize(rosen, [-1.2, 1], jac=rosen_der, method=fastopt.interop.scipy.bfgs).x.round(4)
        array([1., 1.])
    """
    result = _solve("bfgs", None, fun, x0, args, options)
    result.hess_inv = result.hess_inv.todense()
    return result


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
    if "tol" in given:
        given.setdefault("gtol", given.pop("tol"))
    keywords = {name: given.pop(name) for name in _PASSED_ON if name in given}
    keywords |= {name: _limit(given.pop(name)) for name in _LIMITS if name in given}
    if "callback" in given:
        keywords["callback"] = _adapt_callback(given.pop("callback"))
    jac, disp = given.pop("jac", None), given.pop("disp", False)
    if jac is not True and not callable(jac):
        # SciPy turns "2-point" and its like into None before a custom method sees them.
        raise TypeError(
            f"fastopt's {method} needs jac=True, with a fun that returns (value, gradient), or a "
            "function as jac. It takes no finite differences of its own: for those, pass "
            "jac=lambda x: scipy.optimize.approx_fprime(x, fun)"
        )
    if given:
        message = f"fastopt's {method} does not use {', '.join(given)}"
        warnings.warn(message, OptimizeWarning, stacklevel=4)

    njev = 0

    def gradient(x: Any, *args: Any) -> Any:
        nonlocal njev
        njev += 1
        return np.atleast_1d(jac(x, *args))  # SciPy lets one variable have a scalar gradient.

    result = minimize(
        fun,
        x0,
        jac=gradient if callable(jac) else jac,
        method=method,
        args=args,
        memory=memory,
        **keywords,
    )
    if disp:
        print(f"{result.message}: fun = {result.fun:g} after {result.nit} iterations")
    return OptimizeResult(
        x=result.x,
        fun=result.fun,
        jac=result.jac,
        hess_inv=result._descent.inverse,
        nit=result.nit,
        nfev=result.nfev,
        njev=njev if callable(jac) else result.nfev,
        success=result.success,
        status=_STATUS_CODES[result.status],
        message=result.message,
    )


def _limit(value: object) -> object:
    """SciPy's methods take a limit written as 1e4 or as infinity."""
    if isinstance(value, float) and (value.is_integer() or value == math.inf):
        return int(min(value, sys.maxsize))
    return value


def _adapt_callback(callback: Callable[..., object]) -> Callable[[MinimizeState], object]:
    """SciPy tells its two kinds of callback apart by the name of the parameter."""
    _checks.function("callback", callback)
    try:
        parameters = set(inspect.signature(callback).parameters)
    except ValueError:  # Some built-in functions have no signature.
        parameters = set()
    if parameters != {"intermediate_result"}:
        return lambda state: callback(state.x)
    return lambda state: callback(
        intermediate_result=OptimizeResult(x=state.x, fun=state.fun, jac=state.jac, nit=state.step)
    )
