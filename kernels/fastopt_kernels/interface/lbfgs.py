"""L-BFGS in the compact form of Byrd, Nocedal and Schnabel (1994), on a ring of pairs."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class Ring(NamedTuple):
    """Room for m pairs, of which the first `count` slots are in use.

    The small matrices are float64 and are indexed by slot, not by age. Age shows only in where
    `inverse` has its zeros, so no kernel needs to know it, and an eviction moves nothing.

    Attributes:
        rows: (2m, n). Slot j holds s in row 2j and y in row 2j + 1, so that the pairs in use are
            one contiguous matrix.
        inverse: (m, m). R⁻¹, where R[i, j] is sᵢ·yⱼ unless pair i is newer than pair j.
        gram: (m, m). Y Yᵀ.
        curvature: (m,). The diagonal of R.
    """

    rows: Array
    inverse: Array
    gram: Array
    curvature: Array


class Summary(NamedTuple):
    """What decides an update. Kernels return these fields, in this order, as a float64 array.

    Attributes:
        finite: 1 if s, y and the gradient have only finite entries. If 0, the rest means nothing.
        sy: s·y.
        ss: s·s.
        yy: y·y.
        grad_norm: The gradient's norm.
        border_size: The sum of the border's magnitudes. It may be NaN.
    """

    finite: float
    sy: float
    ss: float
    yy: float
    grad_norm: float
    border_size: float


class Placement(NamedTuple):
    """How an accepted pair is stored.

    Attributes:
        slot: Where it goes.
        scale: The power of two by which both s and y are multiplied.
        sy: s·y of the scaled pair.
        yy: y·y of the scaled pair.
    """

    slot: int
    scale: float
    sy: float
    yy: float


class Lbfgs(Protocol):
    """Vectors are contiguous, of shape (n,) with n >= 1, and have the dtype of the rows."""

    def lbfgs_border(
        self, ring: Ring, count: int, slot: int, s: Array, y: Array, grad: Array, v: Array
    ) -> tuple[Array, Array, Array]:
        """Measure a pair that would go in `slot`. An absent `grad` or `v` is an empty array.

        Returns:
            A `Summary`. The border: R⁻¹ S y and Y y as the rows of a (2, count) float64 array,
            from which the pair now in `slot` is left out, as zeros. And, in a form private to the
            back end, what this pass over the rows has learnt for a product with `v`.
        """

    def lbfgs_store(
        self, ring: Ring, placement: Placement, s: Array, y: Array, border: Array
    ) -> None:
        """Copy a measured pair into its slot, and give the small matrices its row and column."""

    def lbfgs_product(
        self, ring: Ring, count: int, gamma: float, scale: float, v: Array, out: Array
    ) -> None:
        """Write scale · H v to `out`, which must not overlap v."""

    def lbfgs_finish_product(
        self,
        ring: Ring,
        count: int,
        slot: int,
        learnt: Array,
        gamma: float,
        scale: float,
        v: Array,
        out: Array,
    ) -> None:
        """The bits of `lbfgs_product`, after `lbfgs_border` saw v and `slot` was then filled."""


LBFGS = Family[Lbfgs]("lbfgs")

if TYPE_CHECKING:
    from fastopt_kernels.cpu import lbfgs as cpu
    from fastopt_kernels.cuda import lbfgs as cuda
    from fastopt_kernels.generic import lbfgs as generic

    _BACK_ENDS: tuple[Lbfgs, ...] = (generic, cpu, cuda)
