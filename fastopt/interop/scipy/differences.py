"""Gradients by finite differences, with SciPy's steps, for a function of a NumPy vector."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._minimize.box import Box
from fastopt._minimize.objective import real_number
from fastopt_kernels.arrays import Array, ieee_silently

_SMALL = 0.1  # Below this, |x| may be the scale on which the function changes.
_NARROWEST = 1e-6
_WIDENING = 100.0
_WIDEST = 0.1  # No step is widened beyond this share of max(1, |x|).


class FiniteDifferences:
    """Gives a function's value and its estimated gradient, and never calls it outside a box.

    Args:
        fun: Called as `fun(x, *args)`.
        absolute_step: A step for all variables, or one for each.
        relative_step: Otherwise, the same as a share of |x|. By default a step is the square root
            of ε, or for central differences its cube root times max(1, |x|).
        mapper: Like `map`. It makes the calls for one gradient.

    Attributes:
        is_central: Whether to make two calls for each variable, for an error of second order.
        nfev: The calls of `fun` so far.
        njev: The gradients so far.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        args: tuple[Any, ...],
        box: Box,
        absolute_step: Array | None,
        relative_step: Array | None,
        mapper: Callable[..., Iterable[Any]],
    ) -> None:
        _checks.function("fun", fun)
        self._value_at = functools.partial(_value, fun, args)  # A process pool can pickle this.
        self._box, self._mapper = box, mapper
        self._absolute_step, self._relative_step = absolute_step, relative_step
        self.is_movable = box.lower < box.upper
        self.is_central = False
        self.nfev = self.njev = 0
        self._widths = np.ones(box.lower.shape)  # The factor on each variable's step.
        self._may_narrow = absolute_step is None and relative_step is None
        self._needs_widening = np.zeros(box.lower.shape, bool)

    @property
    def calls_per_gradient(self) -> int:
        return 1 + (1 + self.is_central) * int(self.is_movable.sum())

    def __call__(self, x: Array) -> tuple[float, Array | None]:
        """The gradient is 0 for a fixed variable, and None if the value is not finite."""
        self.nfev += 1
        value = self._value_at(x.copy())
        if not math.isfinite(value):
            return value, None
        self.njev += 1
        probes = self._probes(x)
        values = [self._values(x, probe) for probe in probes]
        self._needs_widening = self._is_short(x, probes[0]) & np.equal(values, value).all(axis=0)
        return value, self._derivatives(x, value, probes, values)

    def refine(self, x: Array, *, has_stalled: bool) -> bool:
        """Go over to a better estimate, if there is one.

        After forward differences come central ones. Then come longer steps for the variables whose
        last steps did not change the value at all, since they may have been lost in rounding.
        Otherwise a run that has stalled gets, once, steps that shrink with a small |x|.
        """
        if not self.is_central:
            self.is_central = True
            return bool(self.is_movable.any())
        if self._needs_widening.any():
            self._widths[self._needs_widening] *= _WIDENING
            return True
        is_small = self.is_movable & (abs(x) < _SMALL)
        if not (has_stalled and is_small.any() and self._may_narrow):
            return False
        self._widths[is_small], self._may_narrow = np.maximum(abs(x[is_small]), _NARROWEST), False
        return True

    @ieee_silently
    def _is_short(self, x: Array, probe: Array) -> Array:
        """Whether each variable's step could be widened."""
        lower, upper = self._box
        longest = np.minimum(_WIDEST * np.maximum(1, abs(x)), upper - lower)
        return self.is_movable & (_WIDENING * abs(probe - x) <= longest) & (probe != x)

    @ieee_silently
    def _probes(self, x: Array) -> list[Array]:
        """Where each variable is moved to, in one round of calls or two."""
        lower, upper = self._box
        root = float(np.finfo(x.dtype).eps) ** (1 / 3 if self.is_central else 1 / 2)
        scaled = root * np.where(x < 0, -1, 1) * np.maximum(1, abs(x))
        step = scaled if self.is_central else root
        if self._absolute_step is not None:
            step = self._absolute_step
        elif self._relative_step is not None:
            step = self._relative_step * x
        step = np.where((x + step).astype(x.dtype) == x, scaled, step)  # Lost in rounding.
        step = step * self._widths

        def fits(move: Array) -> Array:
            return (lower <= x + move) & (x + move <= upper)

        reach = (1 + self.is_central) * step
        most_room = np.where(upper - x >= x - lower, upper - x, lower - x)
        moves = [np.where(fits(reach), reach, np.where(fits(-reach), -reach, most_room))]
        if self.is_central:
            both_ways = fits(step) & fits(-step)
            moves = [np.where(both_ways, step, moves[0]), np.where(both_ways, -step, moves[0] / 2)]
        return [(x + move).astype(x.dtype).clip(lower, upper) for move in moves]

    def _values(self, x: Array, probe: Array) -> Array:
        def moved(index: int) -> Array:
            point = x.copy()
            point[index] = probe[index]
            return point

        indices = np.flatnonzero(self.is_movable).tolist()
        self.nfev += len(indices)
        values = np.zeros(x.size)
        values[indices] = list(self._mapper(self._value_at, map(moved, indices)))
        return values

    @ieee_silently
    def _derivatives(
        self, x: Array, value: float, probes: list[Array], values: list[Array]
    ) -> Array:
        steps = np.array(probes, "float64") - x
        slopes = (np.array(values) - value) / steps
        if self.is_central:
            # The parabola through the three points, unless the box is too narrow to hold three.
            parabola = (slopes[0] * steps[1] - slopes[1] * steps[0]) / (steps[1] - steps[0])
            slopes[0] = np.where((steps[1] != 0) & (steps[1] != steps[0]), parabola, slopes[0])
        return np.where(self.is_movable, slopes[0], 0)


def _value(fun: Callable[..., Any], args: tuple[Any, ...], x: Array) -> float:
    return real_number(fun(x, *args))
