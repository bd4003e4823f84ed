"""Bounds on which the objective has no finite value or gradient, as log x and √x have none at 0.

Backing off from one would hold every variable to the step of the one that is nearest its bound.
So the search starts again in a smaller box. A variable that the gradient pushes outwards to the
very end may go to the last float before its bound, which then holds it as the bound would. Any
other goes only most of the way.
"""

from collections.abc import Callable

import numpy as np

from fastopt._minimize.box import Box
from fastopt_kernels.arrays import Array, ieee_silently, namespace, to_host

_INSET = 0.9


class OpenBounds:
    """The smaller boxes of a run that has met such a bound."""

    @ieee_silently
    def __init__(self, box: Box) -> None:
        lower, upper = map(to_host, box)
        tiny = np.finfo(lower.dtype).tiny  # Subnormal numbers may be flushed to the bound.
        low = np.maximum(np.nextafter(lower, upper), lower + tiny)
        high = np.minimum(np.nextafter(upper, lower), upper - tiny)
        xp, fits = namespace(box.lower), low <= high
        self._box = box
        self._last = Box(
            xp.asarray(np.where(fits, low, lower)), xp.asarray(np.where(fits, high, upper))
        )

    def holding(self, x: Array) -> Box:
        """The box whose sides have moved to each variable that is on the last float before one."""
        xp, (lower, upper), (low, high) = namespace(x), self._box, self._last
        return Box(xp.where(x <= low, x, lower), xp.where(x >= high, x, upper))

    @ieee_silently
    def remaining_fall(self, x: Array, gradient: Array) -> float:
        """The most that the gradient promises for the last step of such a variable to its bound."""
        xp, (lower, upper), (low, high) = namespace(x), self._box, self._last
        gap = xp.where(x <= low, x - lower, xp.where(x >= high, x - upper, 0))
        return float((gap * gradient).max())

    def retreat(
        self,
        x: Array,
        trial: Array,
        gradient: Array,
        objective: Callable[[Array], tuple[float, Array]],
    ) -> Box:
        """The box for a search from x, once its trial has given this gradient and nothing finite.

        One call of the objective, just inside the bounds that are to blame, shows where it pushes.
        """
        xp, box = namespace(x), self.holding(x)
        blamed = ~xp.isfinite(gradient)
        blamed = (blamed | ~blamed.any()) & (trial != x)
        nearest = Box(
            xp.where(blamed, xp.minimum(self._last.lower, x), box.lower),
            xp.where(blamed, xp.maximum(self._last.upper, x), box.upper),
        )
        probe = trial.clip(*nearest)
        value, gradient = objective(probe.copy())
        usable, smaller = xp.isfinite(gradient) & bool(np.isfinite(value)), inset(box, x)
        return Box(
            xp.where(usable & (probe <= nearest.lower) & (gradient > 0), probe, smaller.lower),
            xp.where(usable & (probe >= nearest.upper) & (gradient < 0), probe, smaller.upper),
        )


@ieee_silently
def inset(box: Box, x: Array) -> Box:
    """The box that reaches from x most of the way to each bound."""
    return Box(*((x + _INSET * (side - x)).clip(*box) for side in box))
