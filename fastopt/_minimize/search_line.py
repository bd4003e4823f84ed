"""The line x - step · direction, clipped to any box, whose vectors become numbers for a search."""

import math
from collections.abc import Callable

import numpy as np

from fastopt._backend import backend_for
from fastopt._minimize.box import Box
from fastopt._minimize.line_search import Chord, Failure, TrialStep, Wolfe, strong_wolfe
from fastopt._minimize.noise import LEAST_NOISE, observed_noise
from fastopt._minimize.open_bounds import OpenBounds, inset
from fastopt_kernels.arrays import Array, is_device_array, namespace
from fastopt_kernels.interface.box import BOX, ClippedPath
from fastopt_kernels.interface.line import LINE

# Just over 1, so that rounding cannot leave a variable short of the bound that it is to meet.
_REACH = 1 + 2.0**-50
# An infinite value is most likely a barrier, which may overflow just inside. That is looked at only
# once the bound cuts steps to this share.
_CHOKED = 1e-4


class _UndefinedOnBound(Exception):
    """A trial that took a variable to its bound had no finite value or slope."""


class SearchLine:
    """Searches from a run's current point, and moves that point to where a search has ended.

    Args:
        objective: Gives the value and the flat gradient at a flat point, which it may keep.
        x: The current point, flat. It and its `gradient` are written in place.

    Attributes:
        last: The latest trial, which after a successful search is the accepted one.
        gradient_size: The projected gradient's largest magnitude there.
        noise: What the latest search knew, at its end, of the noise in values.
        fell_short: Whether it ran out of trials, and took a step that is too short.
        bend: The step at which its first variable meets a bound.
        open_bounds: Set once the objective has proved undefined on a bound.
    """

    def __init__(
        self,
        objective: Callable[[Array], tuple[float, Array]],
        x: Array,
        gradient: Array,
        box: Box | None,
        wolfe: Wolfe,
    ) -> None:
        self.objective, self._box, self._wolfe = objective, box, wolfe
        self.open_bounds: OpenBounds | None = None
        self._holding = box  # The box whose sides hold variables.
        self._limits = box  # What the latest search was clipped to: that box, or a smaller one.
        self._x, self._gradient, self._xp = x, gradient, namespace(x)
        backend = backend_for(on_device=is_device_array(x))
        self._kernels, self._box_kernels = LINE.on(backend), BOX.on(backend)
        self._y = self._xp.empty_like(x)
        self._projected = gradient if box is None else self._xp.empty_like(x)
        self.last, self.gradient_size = TrialStep(0.0, math.nan, math.nan), math.nan
        self.noise, self.fell_short, self.bend = 0.0, False, math.inf
        self._least_noise = LEAST_NOISE[x.dtype]
        self._trials: list[TrialStep] = []
        self._direction: Array = None
        self._trial_gradient: Array = None  # The objective's own array, good until its next call.
        self._point: Array = None  # A new array for each trial, since the objective may keep it.
        self._placed: float | None = None  # The step whose point is formed but not yet evaluated.
        self._foreseen = math.nan  # In a box, gradient · (point - x).
        self._overflowed = False

    def expect_open_bounds(self, expected: bool) -> None:
        """Take over what an earlier part of the run has found."""
        if expected and self._box is not None:
            self.open_bounds = OpenBounds(self._box)
            self._holding = self.open_bounds.holding(self._x)

    def projected_gradient(self) -> Array:
        """The gradient at x, with zeros where it holds a variable on a bound."""
        box = self._holding
        return self._gradient if box is None else box.projected(self._x, self._gradient)

    def size_of(self, gradient: Array) -> float:
        """The largest magnitude of a gradient at x, once projected. Not finite unless all are."""
        x = self._x
        if self._holding is None:
            return self._kernels.measure_gradient(gradient, x)[1]
        at_x = ClippedPath(x, x, 0.0, *self._holding)
        _, change, size = self._box_kernels.measure_projected(at_x, gradient)
        return size if math.isfinite(change) else math.nan

    def length_of(self, direction: Array) -> float:
        return math.sqrt(self._kernels.measure_gradient(direction, direction)[0])

    def search(self, direction: Array, step: float, value: float, noise: float) -> Failure | None:
        """Search from this step on, and again if the values prove noisier than was thought.

        Args:
            direction: In a box, it is zeroed for the variables that are held on their bounds.
            step: The first to try.
            value: That at x.
            noise: The noise that has been observed in values so far.
        """
        self._direction, self.noise, self._limits = direction, noise, self._holding
        try:
            return self._search(step, value, noise)
        except _UndefinedOnBound:
            return self._search(self.last.step, value, noise)

    def _search(self, step: float, value: float, noise: float) -> Failure | None:
        ascent = self._place(step)
        if not math.isfinite(ascent):
            return Failure.NON_FINITE
        if ascent <= 0:  # Rounding has cost H its definiteness.
            return Failure.NO_DECREASE
        start, wolfe = TrialStep(0.0, value, -ascent), self._wolfe
        noise = max(noise, self._least_noise * abs(value))
        for _ in range(3):
            self._trials = []
            found = self._find(start, step, noise)
            ran_out = len(self._trials) >= wolfe.max_trials
            self.fell_short = ran_out and self.last.slope < wolfe.curvature * start.slope
            if not ran_out and isinstance(found, TrialStep):
                return None
            if not (observed := observed_noise(start, self._trials)) > noise:
                break
            self.noise = noise = observed
        return None if isinstance(found, TrialStep) else found

    def take_step(self) -> tuple[Array, Array, Array]:
        """Move to the last trial. Give s (in the direction's memory), y and the projected g."""
        x, s, step, y = self._x, self._direction, self.last.step, self._y
        if self._limits is None:
            self._kernels.take_step(x, s, step, self._gradient, self._trial_gradient, y)
            return s, y, self._projected
        path = ClippedPath(x, s, step, *self._limits)
        self._box_kernels.take_clipped_step(
            path, self._gradient, self._trial_gradient, y, self._projected
        )
        if self.open_bounds:
            self._holding = self.open_bounds.holding(x)
        if self._limits is not self._holding:  # The kernels took the limits to hold variables.
            self._projected[...] = self.projected_gradient()
            self.gradient_size = self.size_of(self._gradient)
        return s, y, self._projected

    def _find(self, start: TrialStep, step: float, noise: float) -> TrialStep | Failure:
        return strong_wolfe(self._evaluate, start, step, self._wolfe, noise=noise, bend=self.bend)

    def _place(self, step: float) -> float:
        """Form a trial point. The same pass gives gradient · direction at x."""
        self._point = self._trial_gradient = None  # Their memory can serve the next ones.
        self._point = self._xp.empty(self._x.size, self._x.dtype)
        if self._limits is None:
            ascent, self._overflowed = self._kernels.trial_point(
                self._x, self._direction, step, self._gradient, self._point
            )
        else:
            path = ClippedPath(self._x, self._direction, step, *self._limits)
            ascent, self._foreseen, rate = self._box_kernels.clipped_point(
                path, self._gradient, self._point
            )
            self._overflowed = not math.isfinite(self._foreseen)
            self.bend = _REACH / rate if rate else math.inf
        self._placed = step
        return ascent

    def _evaluate(self, step: float) -> TrialStep:
        if step != self._placed:
            self._place(step)
        if self._overflowed:
            return TrialStep(step, math.nan, math.nan)
        self._placed = None
        value, self._trial_gradient = self.objective(self._point)
        if self._limits is None:
            ascent, self.gradient_size = self._kernels.measure_gradient(
                self._trial_gradient, self._direction
            )
            self.last = TrialStep(step, value, -ascent)
        else:
            self.last = self._measure_in(self._limits, step, value)
            if self._limits is self._holding and step >= self.bend and not self.last.is_finite:
                self._limits = self._retreat(self._limits)
                raise _UndefinedOnBound
        self._trials.append(self.last)
        return self.last

    def _retreat(self, box: Box) -> Box:
        """A smaller box, after the last trial has met a bound of this one and was not finite."""
        x, (step, value, *_) = self._x, self.last
        if value == -math.inf:  # There is no minimum beside that bound to be held at.
            return inset(box, x)
        self.open_bounds = self.open_bounds or OpenBounds(box)
        if value == math.inf and self.bend > _CHOKED * step:
            return inset(box, x)
        with np.errstate(all="ignore"):
            trial = (x - step * self._direction.astype("float64")).astype(x.dtype)
        return self.open_bounds.retreat(x, trial.clip(*box), self._trial_gradient, self.objective)

    def _measure_in(self, box: Box, step: float, value: float) -> TrialStep:
        ascent, change, self.gradient_size = self._box_kernels.measure_projected(
            ClippedPath(self._x, self._direction, step, *box), self._trial_gradient
        )
        chord = Chord(self._foreseen, change) if step >= self.bend else None
        return TrialStep(step, value, -ascent if math.isfinite(change) else math.nan, chord)
