"""The blend behind every damping of a curvature pair.

Powell's damping moves s towards H y until s·y is large enough; modified damping moves y towards s
until y·s is. Both move a `vector` towards a `target`, as measured along a `probe`.
"""

from typing import Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class Damping(Protocol):
    def damp(
        self, vector: Array, target: Array, probe: Array, mu: float, probe_copy: Array
    ) -> tuple[Array, Array]:
        """Blend contiguous vectors of one size and dtype, and fill `probe_copy` unless it is empty.

        With a = vector·probe and b = target·probe, θ is (1 - mu) b / (b - a) if b > 0 and
        a < mu b, and otherwise 1.

        Returns:
            θ vector + (1 - θ) target, which is an exact copy if θ is 1, and θ: a float on the
            host, and a 0-d float64 array on a device.
        """


DAMPING = Family[Damping]("damping")
