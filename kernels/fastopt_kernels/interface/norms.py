"""Reductions and scaling over many tensors at once."""

from collections.abc import Sequence
from typing import Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class Norms(Protocol):
    """Each takes one or more arrays of one dtype, in one kernel call or launch.

    The arrays are dense, and paired ones share a layout. Results are float64 arrays that stay on
    the device. Only `measure` takes no 16-bit arrays.
    """

    def global_norm(self, arrays: Sequence[Array]) -> Array:
        """The Euclidean norm of all the elements, 0-d. No square overflows or vanishes."""

    def scale(self, arrays: Sequence[Array], factor: float) -> None:
        """Multiply in place, by the two factors of `split_scale` in turn. Round to the nearest."""

    def measure(self, grads: Sequence[Array], averages: Sequence[Array]) -> Array:
        """YellowFin's four sums: ‖g‖ as in `global_norm`, g·b, b·b, and g's count of non-zeros."""


NORMS = Family[Norms]("norms")
