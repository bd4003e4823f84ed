"""L-BFGS in the compact form of Byrd, Nocedal and Schnabel (1994), on a ring of pairs."""

from typing import NamedTuple, Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class Ring(NamedTuple):
    """Room for m pairs, of which the first `count` slots are in use.

    The small matrices are float64 and are indexed by slot, not by age. Age shows only in where
    `inverse` has its zeros, so no kernel needs to know it, and an eviction moves nothing.

    A ring is narrow if its rows are float32 while the vectors are float64. A pair is then rounded
    to float32's digits before any sum is taken, so that H is exactly that of the rounded pairs.

    Attributes:
        rows: (2m, n). Slot j holds s in row 2j and y in row 2j + 1, so that the pairs in use are
            one contiguous matrix.
        inverse: (m, m). R⁻¹, where R[i, j] is sᵢ·yⱼ unless pair i is newer than pair j.
        gram: (m, m). Y Yᵀ.
        curvature: (m,). The diagonal of R.
        scales: (2m,). The power of two that each row is to be multiplied by. It is 1 unless the
            ring is narrow, when it gives the rows the range of float64.
    """

    rows: Array
    inverse: Array
    gram: Array
    curvature: Array
    scales: Array


class Lbfgs(Protocol):
    """Vectors are contiguous, of shape (n,) with n >= 1, and all of one dtype."""

    def lbfgs_update(
        self,
        ring: Ring,
        count: int,
        slot: int,
        gamma: float,
        s: Array,
        y: Array,
        grad: Array,
        v: Array,
        out: Array,
    ) -> tuple[int, float, float]:
        """Put a pair in `slot`, if `formulas.pairs` accepts it. A device is waited for once.

        The small matrices gain a border: R⁻¹ S y and Y y, over the pairs that stay. Once the pair
        is stored, `out`, which may be s or y, gets the bits of `lbfgs_product` with v, for one
        more pass over the rows instead of two. An absent `grad`, `v` or `out` is an empty array.

        Returns:
            The status and, if the pair was stored, the new γ and the pair's y·y / s·y.
        """

    def lbfgs_product(self, ring: Ring, count: int, gamma: float, v: Array, out: Array) -> None:
        """Write H v to `out`, which must not overlap v. There is at least one pair."""


LBFGS = Family[Lbfgs]("lbfgs")
