"""Minimisation by L-BFGS or BFGS: the arguments and the result."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from numpy.typing import DTypeLike

from fastopt import _checks
from fastopt._intake import FLOATS, Call, Packing, is_array, on_host
from fastopt._minimize.box import read_box
from fastopt._minimize.dense import SelfScalingInverse
from fastopt._minimize.descent import Descent
from fastopt._minimize.line_search import Wolfe
from fastopt._minimize.objective import Objective
from fastopt._minimize.search_line import SearchLine
from fastopt._minimize.stopping import run_until_stopped
from fastopt._state.fields import SavedFields
from fastopt._status import SolverStatus
from fastopt.quasi_newton.lbfgs import LBFGS
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt.quasi_newton.settings import checked_history_dtype

_KIND = "minimize"
_DEFAULT_MEMORY = 10
_METHODS = {"lbfgs": "lbfgs", "bfgs": "bfgs", "L-BFGS-B": "lbfgs", "BFGS": "bfgs"}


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
        x: The last accepted point, as an array or tree like `x0`.
        fun: The objective there.
        jac: Its gradient.
        nit: The number of iterations, those before a resumption included.
        nfev: The number of calls of the objective, likewise.
        success: Whether the gradient, projected if there are bounds, came within `gtol`.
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
    _packing: Packing = field(repr=False)

    @functools.cached_property
    def hess_inv(self) -> Any:
        """The inverse Hessian as learnt, over the flattened variables.

        It is an `LBFGS` for "lbfgs", and a matrix for "bfgs".
        """
        inverse = self._descent.inverse
        with self._packing.call() as call:
            if isinstance(inverse, LimitedInverse):
                return LBFGS._wrapping(copy.deepcopy(inverse), call.result(call.xp.empty(1)))
            return call.result(inverse.todense())

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that the run needs to go on, for `save_state` and `resume=`."""
        with self._packing.call():
            descent = self._descent.state_dict()
        return {"kind": _KIND, "nfev": self.nfev, "leaves": _leaves(self._packing), **descent}


def minimize(
    fun: Callable[..., Any],
    x0: Any,
    *,
    jac: bool | Callable[..., Any],
    method: Literal["lbfgs", "bfgs", "L-BFGS-B", "BFGS"] = "lbfgs",
    bounds: Any = None,
    args: tuple[Any, ...] = (),
    gtol: float = 1e-5,
    maxiter: int = 15000,
    maxfun: int | None = None,
    maxls: int = 20,
    c1: float = 1e-4,
    c2: float = 0.9,
    memory: int | None = None,
    history_dtype: DTypeLike | None = None,
    hess_inv0: Any = None,
    callback: Callable[[MinimizeState], object] | None = None,
    resume: MinimizeResult | Mapping[str, Any] | None = None,
    constraints: tuple[()] | None = None,
) -> MinimizeResult:
    """Find a local minimum of a smooth function, from its values and gradients.

    Each iteration takes x ← x - t·H·g, with a step t that meets the strong Wolfe conditions, and
    then gives the changes in x and g to the inverse Hessian H. If the search fails, H is dropped
    for one steepest-descent step. See Nocedal and Wright, *Numerical Optimization*, chapters 6-7.
    With bounds, g has zeros for the variables that it holds on them, and each step is clipped.

    Unlike SciPy's L-BFGS-B there is no `ftol`: a small change in the value is never a success.

    Args:
        fun: Called as `fun(x, *args)`, with a new array or tree like `x0`. Outside its
            domain it may give an infinite or NaN value: the search then backs off.
        x0: The start: a NumPy or CuPy array, a tensor or a list, of any shape, or a tree of
            them. It is not changed. The run is in float32 if `x0` is, and otherwise in float64.
        jac: True if `fun` returns (value, gradient), or a function `jac(x, *args)`.
        method: "lbfgs" keeps `memory` pairs of vectors. "bfgs" keeps an n × n matrix. SciPy's
            names for them, "L-BFGS-B" and "BFGS", work too.
        bounds: For "lbfgs": a `Bounds`, ours or SciPy's, or a (low, high) pair for each variable,
            with None for no bound. `x0` is clipped to them, and `fun` never called outside.
        args: Further arguments for `fun` and `jac`.
        gtol: The run has converged when max|g| <= gtol, leaving out the variables that g holds on
            their bounds.
        maxiter: The most iterations, those before a resumption included.
        maxfun: The most calls of `fun`, likewise. By default there is no limit.
        maxls: The most trial steps in one line search.
        c1: The share of the decrease foreseen by the slope that a step must achieve.
        c2: The share of the slope that may remain after a step. It must lie between c1 and 1.
        memory: The number of pairs for "lbfgs": by default 10, or that of the run resumed.
        history_dtype: "float32" makes "lbfgs" store the pairs of a float64 run in half the space.
            By default it is that of `x0`, or of the run resumed.
        hess_inv0: A symmetric positive definite matrix from which "bfgs" starts.
        callback: Called after each iteration with `step`, `x`, `fun`, `jac` and `nfev` as the
            attributes of one object. It may raise `StopIteration` to end the run.
        resume: An earlier result, or its `state_dict()`. The run goes on from there, and if the
            objective is the same, with the bits of a run that never stopped. One call of `fun`,
            outside `nfev` and `maxfun`, measures that point anew. `x0` then gives only the kind,
            device, shape and dtype.
        constraints: Refused: these methods take only bounds.

    Returns:
        A result with `x`, `fun`, `jac`, `hess_inv`, `nit`, `nfev`, `success`, `status` and
        `message`.

    Example:
        >>> import fastopt
        >>> from scipy.optimize import rosen, rosen_der
        >>> result = fastopt.minimize(rosen, [-1.2, 1.0], jac=rosen_der)
        >>> result.status, result.x.round(4)
        (<SolverStatus.CONVERGED: 'converged'>, array([1., 1.]))
    """
    if constraints is not None and not (isinstance(constraints, (tuple, list)) and not constraints):
        raise ValueError("constraints are not supported, other than bounds. Use SciPy's SLSQP")
    family = _METHODS[_checks.choice("method", method, _METHODS)]
    if family == "bfgs":
        _refuse_given("lbfgs", bounds=bounds, memory=memory, history_dtype=history_dtype)
    else:
        _refuse_given("bfgs", hess_inv0=hess_inv0)
    gtol = _checks.number("gtol", gtol, at_least=0)
    maxiter = _checks.count("maxiter", maxiter, at_least=0)
    c1 = _checks.number("c1", c1, above=0, below=1)
    wolfe = Wolfe(c1, _checks.number("c2", c2, above=c1, below=1), _checks.count("maxls", maxls))
    if maxfun is not None:
        maxfun = _checks.count("maxfun", maxfun)
    if callback is not None:
        _checks.function("callback", callback)
    packing = Packing("x0", x0)
    if not packing.size:
        raise ValueError("x0 is empty; it must have at least one element")
    objective, box = Objective(fun, jac, args, packing), read_box(bounds, packing)
    saved = None if resume is None else _saved_run(resume, family, packing, bounds is not None)

    with packing.call() as call:
        start = packing.pack("x0", x0) if packing.tree.root else call.read("x0", x0)
        if saved is None and not call.xp.isfinite(start).all():
            raise ValueError("x0 has an infinite or NaN entry; it must be finite")
        inverse: SelfScalingInverse | LimitedInverse
        if family == "bfgs":
            inverse = _dense_inverse(call.xp, packing, hess_inv0 if saved is None else None)
        else:
            inverse = _limited_inverse(call.xp, packing, memory, history_dtype, saved)
        descent = Descent(start, inverse, box)
        del start
        if saved is not None:
            descent.load(saved)
        line = SearchLine(objective, descent.x, descent.gradient, box, wolfe)
        descent.start(line)
        objective.budget = maxfun
        if saved is not None:  # The call that measured the saved point does not count.
            objective.nfev = saved.count("nfev")

        def current() -> MinimizeState:
            x, gradient = map(objective.as_given, (descent.x.copy(), descent.gradient.copy()))
            return MinimizeState(descent.nit, x, descent.value, gradient, objective.nfev)

        after_iteration = None if callback is None else lambda: callback(current())
        status, reason = run_until_stopped(descent, line, after_iteration, gtol, maxiter)
        last = current()
    measure = "max|g|" if box is None else "max|projected g|"
    return MinimizeResult(
        x=last.x,
        fun=last.fun,
        jac=last.jac,
        nit=last.step,
        nfev=last.nfev,
        success=bool(status),
        status=status,
        message=f"{reason} ({measure} = {descent.gradient_size:.3g}, gtol = {gtol:.3g})",
        _descent=descent,
        _packing=packing,
    )


def _refuse_given(only_for: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} is for method={only_for!r} only")


def _leaves(packing: Packing) -> list[str] | None:
    """A tree's names and shapes, in the order in which they are packed."""
    if packing.tree.root is None:
        return None
    return [
        f"{name} {shape}" for name, shape in zip(packing.tree.names, packing.shapes, strict=True)
    ]


def _saved_run(resume: object, method: str, packing: Packing, has_bounds: bool) -> SavedFields:
    """The state to go on from, which must agree with the arguments."""
    state = resume.state_dict() if isinstance(resume, MinimizeResult) else resume
    saved = SavedFields(state, _KIND, "resume")
    _require_same("method", saved["method"], method)
    if _checks.flag("resume['bounded']", saved["bounded"]) and not has_bounds:
        raise ValueError(
            "resume comes from a run with bounds; pass them again, or Bounds() to lift them"
        )
    theirs, ours = saved["leaves"], _leaves(packing)
    if theirs != ours:
        raise ValueError(
            f"resume comes from an x0 with {theirs or 'one array'}, but x0 has "
            f"{ours or 'one array'}; the leaves must agree in name, shape and order"
        )
    return saved


def _dense_inverse(xp: Any, packing: Packing, hess_inv0: Any) -> SelfScalingInverse:
    inverse = SelfScalingInverse(xp, packing.size, packing.dtype)
    if hess_inv0 is not None:
        matrix = on_host("hess_inv0", hess_inv0) if is_array(hess_inv0) else hess_inv0
        inverse.start_from("hess_inv0", Call().read("hess_inv0", matrix))
    return inverse


def _limited_inverse(
    xp: Any, packing: Packing, memory: int | None, history_dtype: Any, saved: SavedFields | None
) -> LimitedInverse:
    """Room for the pairs. A setting that is not given is that of the saved run, if there is one."""
    pairs = _DEFAULT_MEMORY if memory is None else _checks.count("memory", memory)
    stored = checked_history_dtype(history_dtype) or packing.dtype
    if saved is not None:
        curvature = saved.section("curvature").completed("pairs")
        saved_pairs = curvature.count("memory", at_least=1)
        saved_stored = packing.dtype if curvature["scales"] is None else FLOATS[0]
        if memory is not None:
            _require_same("memory", saved_pairs, pairs)
        if history_dtype is not None:
            _require_same("history_dtype", saved_stored.name, stored.name)
        pairs, stored = saved_pairs, saved_stored
    return LimitedInverse(xp, packing.size, pairs, packing.dtype, history_dtype=stored)


def _require_same(name: str, saved: object, given: object) -> None:
    if saved != given:
        raise ValueError(
            f"resume comes from {name}={saved!r}, but {name} is {given!r}; they must agree"
        )
