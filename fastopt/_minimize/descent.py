"""A quasi-Newton run between two iterations, and the iteration that takes it to the next."""

import math
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._intake import FLOATS
from fastopt._minimize.dense import SelfScalingInverse
from fastopt._minimize.line_search import Failure
from fastopt._minimize.search_line import SearchLine
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt_kernels.arrays import Array, namespace

_PATIENCE = 20
# The share of a value that may be rounding error: trust three quarters of its digits.
_NOISE = {dtype: float(np.finfo(dtype).eps) ** 0.75 for dtype in FLOATS}


class Descent:
    """Everything on which the rest of a run depends. All vectors are flat, and its own.

    Attributes:
        x: The current point.
        value: The objective there.
        gradient: Its gradient.
        gradient_size: max|gradient|.
        inverse: The inverse Hessian H, as learnt so far.
        nit: How many iterations are finished.
    """

    def __init__(self, x0: Array, inverse: SelfScalingInverse | LimitedInverse) -> None:
        self.shape: tuple[int, ...] = x0.shape
        self.x: Array = x0.reshape(-1).copy()
        self.value = self.gradient_size = math.nan
        self.gradient: Array = namespace(x0).zeros_like(self.x)
        self.inverse = inverse
        self.nit = 0
        # H · gradient, so that the search goes the opposite way. Unused while H is empty.
        self._direction: Array = namespace(x0).zeros_like(self.x)
        # How far a steepest-descent search looks first.
        self._stride = 1.0
        # Whether the objective has been found to work in float32, although x is float64.
        self._coarse_values = False
        self._lowest_value = self._lowest_gradient_size = math.inf
        self._last_improved = 0

    def start(self, line: SearchLine) -> None:
        """Evaluate the current point. A loaded run may have been that of another objective."""
        value, gradient = line.objective(self.x.reshape(self.shape).copy())
        _, self.gradient_size = line.measure(gradient, self._direction)
        if value == self.value and bool((gradient == self.gradient).all()):
            return
        self.value, self.gradient[...] = value, gradient
        if not self.inverse.is_empty:
            self.inverse.apply(self.gradient, self._direction)
        self._lowest_value = self._lowest_gradient_size = math.inf
        self._note_new_lows()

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
        if self.inverse.is_empty or self._search(line, direction, 1.0) is not None:
            # Scaled, since the gradient's own square might overflow or vanish.
            with np.errstate(under="ignore"):
                wide = self.gradient.astype("float64") / self.gradient_size
                direction = wide.astype(self.x.dtype, copy=False)
            length = math.sqrt(line.measure(direction, direction)[0])
            if failure := self._search(line, direction, self._stride / length):
                return failure
            self._stride = line.last.step * length
            self.inverse.clear()

        self.value, self.gradient_size = line.last.value, line.gradient_size
        s, y = line.take_step()
        self.inverse.update_and_apply(s, y, self.gradient, self._direction)
        self.nit += 1
        self._note_new_lows()
        return None

    def _search(self, line: SearchLine, direction: Array, step: float) -> Failure | None:
        """If values seem to contradict slopes, try trusting them only as far as float32's."""
        noise = _NOISE[FLOATS[0] if self._coarse_values else self.x.dtype]
        failure = line.search(direction, step, self.value, noise * abs(self.value))
        if failure is Failure.NO_DECREASE and noise < _NOISE[FLOATS[0]]:
            failure = line.search(direction, step, self.value, _NOISE[FLOATS[0]] * abs(self.value))
            self._coarse_values = failure is None
        return failure

    def _note_new_lows(self) -> None:
        if self.value < self._lowest_value:
            self._lowest_value, self._last_improved = self.value, self.nit
        if self.gradient_size < self._lowest_gradient_size:
            self._lowest_gradient_size, self._last_improved = self.gradient_size, self.nit

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.inverse, LimitedInverse):
            method, curvature = "lbfgs", {"memory": self.inverse.memory, **self.inverse.state()}
        else:
            matrix = None if self.inverse.is_empty else self.inverse.state()
            method, curvature = "bfgs", {"matrix": matrix}
        return {
            "method": method,
            "x": self.x.reshape(self.shape).copy(),
            "value": self.value,
            "gradient": self.gradient.copy(),
            "direction": self._direction.copy(),
            "curvature": curvature,
            "nit": self.nit,
            "stride": self._stride,
            "coarse_values": self._coarse_values,
            "lowest_value": self._lowest_value,
            "lowest_gradient_size": self._lowest_gradient_size,
            "last_improved": self._last_improved,
        }

    def load(self, saved: SavedFields) -> None:
        """Take over a `state_dict()` of the same method and memory."""

        def vector(key: str, shape: tuple[int, ...]) -> Array:
            array = saved.array(key, shape=shape, dtype=self.x.dtype)
            return namespace(self.x).asarray(array.reshape(-1))

        self.x = vector("x", self.shape)
        self.gradient = vector("gradient", self.x.shape)
        self._direction = vector("direction", self.x.shape)
        if not namespace(self.x).isfinite(self.gradient).all():
            raise ValueError(f"{saved.name} has no finite gradient to go on from; start afresh")
        self.value = saved.number("value")
        if isinstance(self.inverse, LimitedInverse):
            self.inverse.load(saved, "curvature")
        elif saved.section("curvature")["matrix"] is not None:
            self.inverse.load(saved.section("curvature"), "matrix")
        self.nit = saved.count("nit")
        self._stride = saved.number("stride", above=0, finite=False)
        self._coarse_values = _checks.flag(f"{saved.name}['coarse_values']", saved["coarse_values"])
        self._lowest_value = saved.number("lowest_value")
        self._lowest_gradient_size = saved.number("lowest_gradient_size", at_least=0)
        self._last_improved = saved.count("last_improved")
