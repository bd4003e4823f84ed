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
        return value, self._derivatives(x, value, probes, [self._values(x, p) for p in probes])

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
