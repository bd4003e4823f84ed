"""The line x - step · direction, whose vectors become numbers for the line search."""

import math

from fastopt._backend import backend_for
from fastopt._minimize.line_search import Failure, TrialStep, strong_wolfe
from fastopt._minimize.objective import Objective
from fastopt_kernels.arrays import Array, is_device_array, namespace
from fastopt_kernels.interface.line import LINE


class SearchLine:
    """Searches from a run's current point, and moves that point to where a search has ended.

    Args:
        x: The current point, flat. It and its `gradient` are written in place.
        shape: The shape in which the objective takes a point.

    Attributes:
        last: The latest trial, which after a successful search is the accepted one.
        gradient_size: max|gradient| there.
    """

    def __init__(
        self, objective: Objective, x: Array, gradient: Array, shape: tuple[int, ...], maxls: int
    ) -> None:
        self.objective, self._shape, self._max_trials = objective, shape, maxls
        self._x, self._gradient = x, gradient
        self._xp, self._kernels = namespace(x), LINE.on(backend_for(on_device=is_device_array(x)))
        self._y = self._xp.empty_like(x)
        self.last, self.gradient_size = TrialStep(0.0, math.nan, math.nan), math.nan
        self._direction: Array = None
        self._trial_gradient: Array = None  # The objective's own array, good until its next call.
        self._point: Array = None  # A new array for each trial, since the objective may keep it.
        self._placed: float | None = None  # The step whose point is formed but not yet evaluated.
        self._overflowed = False

    def measure(self, gradient: Array, direction: Array) -> tuple[float, float]:
        """gradient · direction and max|gradient|."""
        return self._kernels.measure_gradient(gradient, direction)

    def search(self, direction: Array, step: float, value: float, noise: float) -> Failure | None:
        """Search from this step on. `value` is that at x, and may be off by `noise`."""
        self._direction = direction
        ascent = self._place(step)
        if not math.isfinite(ascent):
            return Failure.NON_FINITE
        if ascent <= 0:  # Rounding has cost H its definiteness.
            return Failure.NO_DECREASE
        start = TrialStep(0.0, value, -ascent)
        found = strong_wolfe(self._evaluate, start, step, noise=noise, max_trials=self._max_trials)
        return None if isinstance(found, TrialStep) else found

    def take_step(self) -> tuple[Array, Array]:
        """Move to the last trial, and return s, in the direction's memory, and y."""
        s, y = self._direction, self._y
        self._kernels.take_step(self._x, s, self.last.step, self._gradient, self._trial_gradient, y)
        return s, y

    def _place(self, step: float) -> float:
        """Form a trial point. The same pass gives gradient · direction at x."""
        self._point = self._trial_gradient = None  # Their memory can serve the next ones.
        self._point = self._xp.empty(self._x.size, self._x.dtype)
        ascent, self._overflowed = self._kernels.trial_point(
            self._x, self._direction, step, self._gradient, self._point
        )
        self._placed = step
        return ascent

    def _evaluate(self, step: float) -> TrialStep:
        if step != self._placed:
            self._place(step)
        if self._overflowed:
            return TrialStep(step, math.nan, math.nan)
        self._placed = None
        value, self._trial_gradient = self.objective(self._point.reshape(self._shape))
        ascent, self.gradient_size = self.measure(self._trial_gradient, self._direction)
        self.last = TrialStep(step, value, -ascent)
        return self.last
