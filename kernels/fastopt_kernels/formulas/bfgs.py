"""The scaling of a pair for the dense update."""

from __future__ import annotations

import math

from fastopt_kernels.interface.bfgs import LARGEST_SHIFT


def pair_scale(largest_s: float, largest_y: float) -> float:
    """The power of two whose square brings the product of these two near 1."""
    shift = -((math.frexp(largest_s)[1] + math.frexp(largest_y)[1]) // 2)
    return math.ldexp(1.0, min(max(shift, -LARGEST_SHIFT), LARGEST_SHIFT))
