"""The vector work of a line search along x - step · direction."""

from typing import Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class Line(Protocol):
    """All arrays are contiguous vectors of one dtype and one length n >= 1.

    A search decides on the host, so numbers come back as Python's, and a device is waited for.
    """

    def trial_point(
        self, x: Array, direction: Array, step: float, gradient: Array, out: Array
    ) -> tuple[float, bool]:
        """Write x - step · direction, formed in float64, to `out`.

        Returns:
            gradient · direction, and whether an entry written is not finite.
        """

    def measure_gradient(self, gradient: Array, direction: Array) -> tuple[float, float]:
        """gradient · direction, and max|gradient|, which is NaN if any entry is."""

    def take_step(
        self, x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array
    ) -> None:
        """Move `x` to the very bits of the trial point, and copy the `new` gradient to `gradient`.

        The change in x replaces `direction`, and the change in the gradient goes to `y`.
        """


LINE = Family[Line]("line")
