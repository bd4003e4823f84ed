"""The L-BFGS product from bare pairs, with nothing prepared beforehand.

Nocedal's two-loop recursion takes O(mn): `cpu` runs it a pair at a time, and `cuda` a batch at a
time. `generic` first forms S Yᵀ, in O(m²n), and then needs only a few matrix products.
"""

from typing import Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family

AUTOMATIC = 0.0
"""The gamma that stands for s·y / y·y of the newest pair."""


class TwoLoop(Protocol):
    def lbfgs_hv(self, S: Array, Y: Array, v: Array, gamma: float) -> Array:
        """H v for (m, n) pairs, oldest first, with m, n >= 1. `generic` also takes an (n, p) v.

        The whole result is NaN unless every pair has s·y > 0 and finite s·s, y·y and 1 / s·y,
        and an automatic gamma is positive and finite.
        """


TWO_LOOP = Family[TwoLoop]("two_loop")
