"""The vector work of a line search in a box."""

from typing import NamedTuple, Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class ClippedPath(NamedTuple):
    """The point clip(x - step · direction, lower, upper). x is within those bounds."""

    x: Array
    direction: Array
    step: float
    lower: Array
    upper: Array


class BoxLine(Protocol):
    """All arrays are contiguous vectors of one dtype and one length n >= 1.

    A variable is *held* by a vector if it lies on a bound, and going against that vector would not
    take it inside. The *projected gradient* is the gradient, with zeros where it holds a variable.
    Numbers come back as Python's, so a device is waited for.
    """

    def clipped_point(
        self, path: ClippedPath, gradient: Array, out: Array
    ) -> tuple[float, float, float]:
        """Zero `direction` where it or the gradient holds x, and write the path's point to `out`.

        Returns:
            gradient · direction; gradient · (out - x), which is finite only if `out` is; and the
            reciprocal of the step at which the first variable meets a bound, or 0 if none does.
        """

    def measure_projected(self, path: ClippedPath, new: Array) -> tuple[float, float, float]:
        """Measure the `new` gradient, which is that at the path's point.

        Returns:
            new · direction over the variables that still move; new · (point - x), which is finite
            only if `new` is; and the projected gradient's largest magnitude.
        """

    def take_clipped_step(
        self, path: ClippedPath, gradient: Array, new: Array, y: Array, projected: Array
    ) -> None:
        """Move `x` to the very bits of the path's point, and copy `new` to `gradient`.

        The change in x replaces `direction`. The change in the gradient goes to `y`, with zeros for
        the variables that stayed on a bound, and the new projected gradient to `projected`.
        """


BOX = Family[BoxLine]("box")
