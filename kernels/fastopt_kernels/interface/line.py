"""The vector work of a line search along x - step · direction."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class Line(Protocol):
    """All arrays are contiguous vectors of one dtype and one length n >= 1."""

    def trial_point(
        self, x: Array, direction: Array, step: float, kept: Array, lent: Array
    ) -> Array:
        """Write x - step · direction, formed in float64, to both `kept` and `lent`.

        Returns:
            One float64 number in an array: how many of the entries written are not finite.
        """

    def measure_gradient(self, gradient: Array, direction: Array, kept: Array | None) -> Array:
        """Reduce a gradient, and copy it to `kept` if that is given.

        Returns:
            Two float64 numbers in one array: gradient · direction, and max|gradient|, which is NaN
            if any entry is.
        """

    def curvature_pair(self, new_x: Array, new_gradient: Array, x: Array, gradient: Array) -> None:
        """Overwrite `x` with s = new_x - x, and `gradient` with y = new_gradient - gradient."""


LINE = Family[Line]("line")

if TYPE_CHECKING:
    from fastopt_kernels.cpu import line as cpu
    from fastopt_kernels.cuda import line as cuda
    from fastopt_kernels.generic import line as generic

    _BACK_ENDS: tuple[Line, ...] = (generic, cpu, cuda)
