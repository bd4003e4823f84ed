"""A quasi-Newton run between two iterations, and the iteration that takes it to the next."""

import math
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._minimize.box import Box
from fastopt._minimize.dense import SelfScalingInverse
from fastopt._minimize.line_search import Failure
from fastopt._minimize.scaling import apply_scaled, is_worth_scaling
from fastopt._minimize.search_line import SearchLine
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt_kernels.arrays import Array, namespace

_PATIENCE = 20
# A bound that cuts a step to less than this share leaves a y that may be all rounding error.
_LEAST_SHARE = 1e-4
# Against a cliff, searches fall short but creep on. To gain this share of the value is no progress.
_CREEPING = 1e-8
_SCALING_REVIEW = 8  # Iterations.


class Descent:
    """Everything on which the rest of a run depends. All vectors are flat, and its own.

    In a box, H acts on the projected gradient, and learns only from the variables that move. While
    the same variables stay on their bounds, that is the free method on the others.

    Attributes:
        x: The current point.
        value: The objective there.
        gradient: Its gradient.
        gradient_size: The largest magnitude of the gradient, or in a box of the projected gradient.
        inverse: The inverse Hessian H, as learnt so far.
        nit: How many iterations are finished.
    """

    def __init__(
        self, x0: Array, inverse: SelfScalingInverse | LimitedInverse, box: Box | None = None
    ) -> None:
        xp = namespace(x0)
        self.shape: tuple[int, ...] = x0.shape
        self.x: Array = x0.reshape(-1).copy()
        self.value = self.gradient_size = math.nan
        self.gradient: Array = xp.zeros(x0.size, x0.dtype)
        self.inverse, self.box = inverse, box
        self.nit = 0
        # H · gradient, so that the search goes the opposite way. Unused while H is empty.
        self._direction: Array = xp.zeros(x0.size, x0.dtype)
        # How far a steepest-descent search looks first.
        self._stride = 1.0
        # The largest difference of two values that the searches have found to be noise.
        self._noise = 0.0
        self._lowest_value = self._lowest_gradient_size = math.inf
        self._last_improved = 0
        # Whether the objective has proved undefined on a bound, and H starts from a diagonal.
        self._has_open_bounds = self._is_scaled = False

    def start(self, line: SearchLine) -> None:
        """Evaluate the current point. A loaded run may have had another objective, or box."""
        if self.box is not None:
            self.box.clip(self.x)
        value, gradient = line.objective(self.x.copy())
        line.expect_open_bounds(self._has_open_bounds)
        self.gradient_size = line.size_of(gradient)
        changed = value != self.value or not bool((gradient == self.gradient).all())
        if changed:
            self.value, self.gradient[...], self._noise = value, gradient, 0.0
            self._lowest_value = self._lowest_gradient_size = math.inf
            self._note_new_lows()
        if (changed or self.box is not None) and not self.inverse.is_empty:
            self._aim(line.projected_gradient())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value) and math.isfinite(self.gradient_size)

    @property
    def is_wandering(self) -> bool:
        """Whether both the value and the gradient have long stopped reaching new lows.

        The line search lets slopes decide where values cannot, so it would follow rounding errors
        for ever. A slow run goes longer between lows, and gets more patience.
        """
        waited = self.nit - self._last_improved
        return waited > _PATIENCE and waited > self._last_improved // 5

    def iterate(self, line: SearchLine) -> Failure | None:
        """Move to the next point, or say why that is impossible."""
        step, value, noise = 1.0, self.value, self._noise
        if self.inverse.is_empty or line.search(self._direction, step, value, noise) is not None:
            # Scaled, since the gradient's own square might overflow or vanish.
            with np.errstate(under="ignore"):
                wide = line.projected_gradient().astype("float64") / self.gradient_size
                direction = wide.astype(self.x.dtype, copy=False)
            length = line.length_of(direction)
            step = self._stride / length
            if failure := line.search(direction, step, value, noise):
                return failure
            if line.last.step != line.bend:
                self._stride = line.last.step * length
            self.inverse.clear()

        s, y, projected = line.take_step()
        self.value, self._noise = line.last.value, line.noise
        self.gradient_size = line.gradient_size
        self._has_open_bounds = line.open_bounds is not None
        self.nit += 1
        if self.nit % _SCALING_REVIEW == 0 and (self._is_scaled or self.nit.bit_count() == 1):
            self._is_scaled = self._needs_scaling()
        if line.last.step == line.bend < _LEAST_SHARE * step:
            self._aim(projected)
        elif self._is_scaled:
            self.inverse.update(s, y)
            self._aim(projected)
        else:
            self.inverse.update_and_apply(s, y, projected, self._direction)
        if not line.fell_short or value - self.value > _CREEPING * abs(value):
            self._note_new_lows()
        return None

    def _aim(self, projected: Array) -> None:
        """Set the direction to H times the projected gradient."""
        if self._is_scaled and isinstance(self.inverse, LimitedInverse) and self.inverse.count:
            apply_scaled(self.inverse, projected, self._direction)
        else:
            self.inverse.apply(projected, self._direction)

    def _needs_scaling(self) -> bool:
        """Whether the bounds suggest a singularity, and a diagonal fits the present pairs."""
        if self.box is None or not (self._has_open_bounds or self.box.nears_tiny_bound(self.x)):
            return False
        return isinstance(self.inverse, LimitedInverse) and is_worth_scaling(self.inverse)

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
            "noise": self._noise,
            "bounded": self.box is not None,
            "open_bounds": self._has_open_bounds,
            "scaled": self._is_scaled,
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
        has_open_bounds, is_scaled = (
            _checks.flag(f"{saved.name}[{key!r}]", saved[key]) for key in ("open_bounds", "scaled")
        )
        if self.box is not None:
            self._has_open_bounds, self._is_scaled = has_open_bounds, is_scaled
        elif saved["bounded"] and not self.inverse.is_empty:
            self.inverse.apply(self.gradient, self._direction)
        self.nit = saved.count("nit")
        self._stride = saved.number("stride", above=0, finite=False)
        self._noise = saved.number("noise", at_least=0, finite=False)
        self._lowest_value = saved.number("lowest_value")
        self._lowest_gradient_size = saved.number("lowest_gradient_size", at_least=0)
        self._last_improved = saved.count("last_improved")
