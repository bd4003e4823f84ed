"""A symmetric matrix that is stored as one triangle, and updated while it is multiplied."""

from typing import NamedTuple, Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class Triangle(NamedTuple):
    """A symmetric (n, n) matrix H, with n >= 1. Both arrays have one dtype.

    Attributes:
        lower: (n (n - 1) / 2,). The entries below the diagonal. Row i starts at `row_start(i)`.
        diagonal: (n,).
    """

    lower: Array
    diagonal: Array


def row_start(row: Array) -> Array:
    """Where a row, or each of an array of rows, begins in `Triangle.lower`."""
    return row * (row - 1) >> 1


class Packed(Protocol):
    """Arrays are contiguous, and of H's dtype unless stated. `factors` are as in `bfgs.py`."""

    def packed_pass(self, H: Triangle, factors: Array, V: Array) -> Array:
        """In one pass, add s wᵀ + w sᵀ to `H.lower`, and multiply the new H by each row of V.

        `factors` may have no rows, but V must have one. A product has the same bits whether the
        update was made in its own pass or in an earlier one. `cpu` also zeroes s and w, in the
        same compiled call, so that Ctrl-C cannot leave them to be added twice.

        Returns:
            The products, in float64 and with V's shape.
        """

    def updated_product(
        self, diagonal: Array, factors: Array, v: Array, Hv: Array, out: Array
    ) -> None:
        """From H's diagonal and H v in float64, write what H v will be after an update. O(n)."""

    def unpack_rows(self, H: Triangle, first_row: int, out: Array) -> None:
        """Fill an (h, n) array with whole rows of H."""


PACKED = Family[Packed]("packed")
