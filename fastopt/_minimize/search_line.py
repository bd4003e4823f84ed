"""The line x - step · direction, clipped to any box, whose vectors become numbers for a search."""

import math
from collections.abc import Callable

from fastopt._backend import backend_for
from fastopt._minimize.box import Box
from fastopt._minimize.line_search import Chord, Failure, TrialStep, Wolfe, strong_wolfe
from fastopt._minimize.noise import LEAST_NOISE, observed_noise
from fastopt_kernels.arrays import Array, is_device_array, namespace
from fastopt_kernels.interface.box import BOX, ClippedPath
from fastopt_kernels.interface.line import LINE

# Just over 1, so that rounding cannot leave a variable short of the bound that it is to meet.
_REACH = 1 + 2.0**-50


class _UndefinedOnBound(Exception):
    """A trial that took a variable to its bound had no finite value or slope."""


class SearchLine:
    """Searches from a run's current point, and moves that point to where a search has ended.

    Many objectives, such as log x, are undefined on a bound itself. Backing off would hold every
    variable to the step of the one that is nearest its bound, so such a search starts again in a
    slightly smaller box.

    Args:
        objective: Gives the value and the flat gradient at a flat point, which it may keep.
        x: The current point, flat. It and its `gradient` are written in place.

    Attributes:
        last: The latest trial, which after a successful search is the accepted one.
        gradient_size: The projected gradient's largest magnitude there.
        noise: What the latest search knew, at its end, of the noise in values.
        fell_short: Whether it ran out of trials, and took a step that is too short.
        bend: The step at which its first variable meets a bound.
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
        self._limits = box  # What the latest search was clipped to: the box, or an inset of it.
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

    def size_of(self, gradient: Array) -> float:
        """The largest magnitude of a gradient at x, once projected. Not finite unless all are."""
        x = self._x
        if self._box is None:
            return self._kernels.measure_gradient(gradient, x)[1]
        at_x = ClippedPath(x, x, 0.0, *self._box)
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
        self._direction, self.noise, self._limits = direction, noise, self._box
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
        if self._box is None or self._limits is None:
            self._kernels.take_step(x, s, step, self._gradient, self._trial_gradient, y)
            return s, y, self._projected
        path = ClippedPath(x, s, step, *self._limits)
        self._box_kernels.take_clipped_step(
            path, self._gradient, self._trial_gradient, y, self._projected
        )
        if self._limits is not self._box:  # The sides of an inset hold no variable.
            self._projected[...] = self._box.projected(x, self._gradient)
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
            if self._limits is self._box and step >= self.bend and not self.last.is_finite:
                self._limits = self._limits.inset(self._x)
                raise _UndefinedOnBound
        self._trials.append(self.last)
        return self.last

    def _measure_in(self, box: Box, step: float, value: float) -> TrialStep:
        ascent, change, self.gradient_size = self._box_kernels.measure_projected(
            ClippedPath(self._x, self._direction, step, *box), self._trial_gradient
        )
        chord = Chord(self._foreseen, change) if step >= self.bend else None
        return TrialStep(step, value, -ascent if math.isfinite(change) else math.nan, chord)
