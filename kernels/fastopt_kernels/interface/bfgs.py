"""The dense inverse BFGS update, in two halves: one that only reads H, and one that writes it.

In exact arithmetic H + s wᵀ + w sᵀ is positive definite. With ε the dtype's epsilon, rounding can
spoil that in three ways. The first half guards against each in O(n).

1. H shrinks along y, by cancellation. What is left there, yᵀH y = s·y, comes from terms of size

       old_terms = Σ Hᵢᵢ yᵢ² + |y·Hy|,    terms = old_terms + 2 ‖s∘y‖ ‖w∘y‖

   The pair is declined unless s·y ≥ margin · ε · terms.

2. H grows, and the errors of its new terms drown an old small eigenvalue. Their norm is about
   √n ε times the diagonal's growth, so each diagonal entry gains a `cover` of twice that. An old
   entry is swamped if margin · cover exceeds it. One may be, when H grows along that axis alone.
   The pair is declined if two are, or if an entry would underflow.

3. Small errors add up over many updates. So once a pair comes within a factor `NEAR_LIMIT` of the
   first limit, the whole diagonal drifts upwards by a share ε, which outweighs them.
"""

from typing import NamedTuple, Protocol

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family

LARGEST_SHIFT = 1000
"""A pair is scaled by 2**shift. With |shift| at most this, the factor is a normal float64."""

NEAR_LIMIT = 4096.0


class Precision(NamedTuple):
    """How far a dtype's rounding is trusted.

    Attributes:
        eps: Its machine epsilon.
        tiny: Its smallest normal number.
        margin: How many times larger than its rounding error a quantity must be. float32 has no
            digits to spare, and takes just enough to keep a sign.
        asymmetry: How much Hᵢⱼ may differ from Hⱼᵢ, as in a computed inverse, over √(Hᵢᵢ Hⱼⱼ).
    """

    eps: float
    tiny: float
    margin: float
    asymmetry: float


PRECISION = {
    np.dtype("float32"): Precision(eps=2.0**-23, tiny=2.0**-126, margin=2.0, asymmetry=2e-2),
    np.dtype("float64"): Precision(eps=2.0**-52, tiny=2.0**-1022, margin=64.0, asymmetry=1e-3),
}


class DenseSummary(NamedTuple):
    """What decides an update. A flag is 1 or 0.

    Attributes:
        finite: 1 if s, y and the gradient have only finite entries. If 0, the rest means nothing.
        sy: s·y of the scaled pair.
        ss: s·s of the scaled pair.
        grad_norm: The gradient's norm.
        bound: A bound on the magnitude of the new H and of both factors. It may be NaN.
        valid: 1 unless y·Hy < 0, or the diagonal, the entries beside it, or the first row and
            column show that H is not symmetric positive definite.
        resolved: 1 if the new H is safe from rounding, by the rules above.
    """

    finite: float
    sy: float
    ss: float
    grad_norm: float
    bound: float
    valid: float
    resolved: float


class Bfgs(Protocol):
    """H is (n, n) and the vectors are (n,), all of one dtype. On the host H has any strides."""

    def dense_product(self, H: Array, v: Array) -> Array:
        """H v, as a new array."""

    def bfgs_factors(self, H: Array, s: Array, y: Array, grad: Array) -> tuple[DenseSummary, Array]:
        """Work out an update without making it. An absent gradient is an empty array.

        The pair is first scaled by the power of two that brings max|s| max|y| near 1. That is
        exact, leaves the update as it is, and keeps every sum in range. It waits for a device once.

        Returns:
            The summary, and the factors: s, w and the new diagonal, as (3, n) in H's dtype.
        """

    def factors_from_product(
        self, diagonal: Array, Hy: Array, s: Array, y: Array, grad: Array
    ) -> tuple[DenseSummary, Array]:
        """`bfgs_factors` for an H that is known by its diagonal, and by H y in float64."""

    def bfgs_update(self, H: Array, factors: Array) -> None:
        """Add s wᵀ + w sᵀ off the diagonal, with the same bits on both sides, and set that."""


DENSE = Family[Bfgs]("bfgs")
