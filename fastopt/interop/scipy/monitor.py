"""What SciPy's methods do after each iteration: call back, keep the point, and test the step."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from fastopt import _checks
from fastopt._minimize.box import Box
from fastopt._minimize.driver import MinimizeState
from fastopt_kernels.arrays import Array, ieee_silently


class Monitor:
    """A callback for `minimize`. It takes the options that it serves out of `options`.

    Attributes:
        points: With `return_all`, every point so far.
        reason: Why it has stopped the run as converged, if it has.
    """

    def __init__(self, x0: Array, box: Box, options: dict[str, Any]) -> None:
        self._callback = _adapted(options.pop("callback")) if "callback" in options else None
        self._ftol = _checks.number("ftol", options.pop("ftol", 0), at_least=0)
        self._xrtol = _checks.number("xrtol", options.pop("xrtol", 0), at_least=0)
        self._box, self._x = box, x0
        self._value = math.nan  # So ftol spares the first step, whose length is only a guess.
        self.points = [x0] if options.pop("return_all", False) else None
        self.reason: str | None = None

    @property
    def is_needed(self) -> bool:
        return bool(self._callback or self._ftol or self._xrtol or self.points)

    def __call__(self, state: MinimizeState) -> None:
        reason = self._why_converged(state.x, state.fun)
        self._x, self._value = state.x.copy(), state.fun
        if self.points:
            self.points.append(self._x)
        if self._callback:
            self._callback(state)
        if reason:
            self.reason = reason
            raise StopIteration

    @ieee_silently
    def _why_converged(self, x: Array, value: float) -> str | None:
        fall = (self._value - value) / max(abs(self._value), abs(value), 1)
        if self._ftol and fall <= self._ftol:
            reason = f"converged by ftol: the value fell by {fall:.3g} of its size"
        elif self._xrtol and (
            np.linalg.norm(x - self._x) <= self._xrtol * (self._xrtol + np.linalg.norm(x))
        ):
            reason = "converged by xrtol: the step was that small beside x"
        else:
            return None
        # A step that ends on a bound may be short only because the bound was near.
        meets_bound = (x != self._x) & ((x == self._box.lower) | (x == self._box.upper))
        return None if meets_bound.any() else reason


def _adapted(callback: Callable[..., object]) -> Callable[[MinimizeState], object]:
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
