"""A quasi-Newton run between two iterations, and the iteration that takes it to the next."""

from __future__ import annotations

import math
import sys
from typing import Any

import numpy as np

from fastopt._backend import backend_for
from fastopt._minimize.inverse_hessian import InverseHessian
from fastopt._minimize.line_search import Failure, Trial, strong_wolfe
from fastopt._minimize.objective import Objective
from fastopt._state.fields import SavedFields
from fastopt_kernels.arrays import Array, is_device_array, namespace, to_host
from fastopt_kernels.interface.line import LINE, Line

_PATIENCE = 20
_UNSHARED = 2  # The references to an attribute that only its owner and `getrefcount` hold.


class Descent:
    """Everything on which the rest of a run depends. All vectors are flat, and its own.

    Attributes:
        x: The current point.
        value: The objective there.
        gradient: Its gradient.
        gradient_size: max|gradient|.
        curvature: The inverse Hessian H, as learnt so far.
        nit: How many iterations are finished.
    """

    def __init__(self, x0: Array, curvature: InverseHessian) -> None:
        self.shape: tuple[int, ...] = x0.shape
        self.x: Array = x0.reshape(-1).copy()
        self.value = self.gradient_size = math.nan
        self.gradient: Array = namespace(x0).empty_like(self.x)
        self.curvature = curvature
        self.nit = 0
        # H · gradient, so that the search goes the opposite way. Unused while H is empty.
        self._direction: Array = namespace(x0).zeros_like(self.x)
        # How far a steepest-descent search looks first.
        self._stride = 1.0
        self._lowest_value = self._lowest_gradient_size = math.inf
        self._last_improved = 0

    def start(self, objective: Objective) -> None:
        """Evaluate the first point."""
        self.value, gradient = objective(self.x.reshape(self.shape).copy())
        self.gradient[...] = gradient
        _, self.gradient_size = _measure(self.gradient, self._direction)
        self._note_records()

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.gradient_size)

    @property
    def is_wandering(self) -> bool:
        """Whether both the value and the gradient have long stopped reaching new lows.

        The line search lets slopes decide where values cannot, so it would follow rounding errors
        for ever. A slow run goes longer between lows, and gets more patience.
        """
        return self.nit - self._last_improved > max(_PATIENCE, self._last_improved // 5)

    def iterate(self, line: SearchLine) -> Failure | None:
        """Move to the next point, or say why that is impossible."""
        direction = self._direction
        found = not self.curvature.is_empty and line.search(direction, 1.0) is None
        if not found:
            # Scaled, since the gradient's own square might overflow or vanish.
            direction = (self.gradient.astype("float64") / self.gradient_size).astype(self.x.dtype)
            length = math.sqrt(_measure(direction, direction)[0])
            if failure := line.search(direction, self._stride / length):
                return failure
            self._stride = line.last.step * length
            self.curvature.forget()

        step, self.value, _ = line.last
        self.gradient_size = line.gradient_size
        s, y = direction, line.spare_vector()
        _kernels_for(s).take_step(self.x, direction, step, self.gradient, line.gradient, y)
        self.curvature.learn_and_apply(s, y, self.gradient, out=self._direction)
        self.nit += 1
        self._note_records()
        return None

    def _note_records(self) -> None:
        if self.value < self._lowest_value:
            self._lowest_value, self._last_improved = self.value, self.nit
        if self.gradient_size < self._lowest_gradient_size:
            self._lowest_gradient_size, self._last_improved = self.gradient_size, self.nit

    def state_dict(self) -> dict[str, Any]:
        return {
            "x": self.x.reshape(self.shape).copy(),
            "value": self.value,
            "gradient": self.gradient.copy(),
            "direction": self._direction.copy(),
            "curvature": self.curvature.state_dict(),
            "nit": self.nit,
            "stride": self._stride,
            "lowest_value": self._lowest_value,
            "lowest_gradient_size": self._lowest_gradient_size,
            "last_improved": self._last_improved,
        }

    def load(self, saved: SavedFields) -> None:
        """Take the place of `start`, with what `state_dict` gave."""

        def vector(key: str, shape: tuple[int, ...]) -> Array:
            array = saved.array(key, shape=shape, dtype=self.x.dtype)
            return namespace(self.x).asarray(array.reshape(-1))

        self.x = vector("x", self.shape)
        self.gradient = vector("gradient", self.x.shape)
        self._direction = vector("direction", self.x.shape)
        _, self.gradient_size = _measure(self.gradient, self._direction)
        if not math.isfinite(self.gradient_size):
            raise ValueError(f"{saved.name} has no finite gradient to go on from; start afresh")
        self.value = saved.number("value")
        self.curvature.load(saved.section("curvature"))
        self.nit = saved.count("nit")
        self._stride = saved.number("stride", above=0, finite=False)
        self._lowest_value = saved.number("lowest_value")
        self._lowest_gradient_size = saved.number("lowest_gradient_size", at_least=0)
        self._last_improved = saved.count("last_improved")


class SearchLine:
    """Turns steps from a run's current point into numbers for the line search.

    Attributes:
        last: The latest trial, which after a successful search is the accepted one.
        gradient: The gradient there. It is the objective's own array, good until the next call.
        gradient_size: max|gradient|.
    """

    def __init__(self, origin: Descent, objective: Objective, max_trials: int) -> None:
        self.last = Trial(0.0, math.nan, math.nan)
        self.gradient: Array = None
        self.gradient_size = math.nan
        self._origin, self._objective, self._max_trials = origin, objective, max_trials
        self._spare: Array = namespace(origin.x).empty_like(origin.x)
        self._placed: float | None = None  # The step whose point lies unused in `_spare`.
        self._overflowed = False

    def search(self, direction: Array, step: float) -> Failure | None:
        """Search along x - step · direction, from this step."""
        ascent, value = self._place(direction, step), self._origin.value
        if not math.isfinite(ascent):
            return Failure.NON_FINITE
        if ascent <= 0:  # Rounding has cost H its definiteness.
            return Failure.NO_DECREASE
        outcome = strong_wolfe(
            lambda step: self._evaluate(direction, step),
            Trial(0.0, value, -ascent),
            step,
            # Trust three quarters of a value's digits.
            noise=float(np.finfo(direction.dtype).eps) ** 0.75 * abs(value),
            max_trials=self._max_trials,
        )
        return outcome if isinstance(outcome, Failure) else None

    def spare_vector(self) -> Array:
        """The objective's last argument again, unless it has kept that or a view of it.

        The C library would return a freed array's pages, and faulting them in again takes several
        times as long as filling them. CuPy has a pool, which also knows when a stream is done.
        """
        if sys.getrefcount(self._spare) > _UNSHARED or is_device_array(self._spare):
            self._spare = namespace(self._spare).empty_like(self._spare)
        return self._spare

    def _place(self, direction: Array, step: float) -> float:
        """Form a trial point. The same pass gives gradient · direction at the origin."""
        self.gradient = None  # Its memory can serve the next one.
        origin, point = self._origin, self.spare_vector()
        summary = _kernels_for(point).trial_point(origin.x, direction, step, origin.gradient, point)
        ascent, overflows = to_host(summary).tolist()
        self._placed, self._overflowed = step, overflows > 0
        return float(ascent)

    def _evaluate(self, direction: Array, step: float) -> Trial:
        if step != self._placed:
            self._place(direction, step)
        if self._overflowed:
            return Trial(step, math.nan, math.nan)
        self._placed = None
        value, self.gradient = self._objective(self._spare.reshape(self._origin.shape))
        ascent, self.gradient_size = _measure(self.gradient, direction)
        self.last = Trial(step, value, -ascent)
        return self.last


def _kernels_for(vector: Array) -> Line:
    return LINE.on(backend_for(on_device=is_device_array(vector)))


def _measure(gradient: Array, direction: Array) -> tuple[float, float]:
    """gradient · direction and max|gradient|."""
    dot, largest = to_host(_kernels_for(gradient).measure_gradient(gradient, direction)).tolist()
    return dot, largest
