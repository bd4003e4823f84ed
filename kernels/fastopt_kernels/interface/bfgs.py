"""The dense inverse BFGS update, in two halves: one that only reads H, and one that writes it."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family

LARGEST_SHIFT = 1000
"""A pair is scaled by 2**shift. With |shift| at most this, the factor is a normal float64."""


class Summary(NamedTuple):
    """What decides an update. Kernels return these fields, in this order, as a float64 array.

    Attributes:
        finite: 1 if s, y and the gradient have only finite entries. If 0, the rest means nothing.
        sy: s·y of the scaled pair.
        ss: s·s of the scaled pair.
        grad_norm: The gradient's norm.
        bound: A bound on the magnitude of the new H and of both factors. It may be NaN.
    """

    finite: float
    sy: float
    ss: float
    grad_norm: float
    bound: float


class Bfgs(Protocol):
    """H is (n, n) and the vectors are (n,), all of one dtype. Only `generic` takes any strides."""

    def dense_product(self, H: Array, v: Array) -> Array:
        """H v, as a new array."""

    def bfgs_factors(self, H: Array, s: Array, y: Array, grad: Array) -> tuple[Array, Array]:
        """Work out an update without making it. An absent gradient is an empty array.

        The pair is first scaled by the power of two that brings max|s| max|y| near 1. That is
        exact, leaves the update as it is, and keeps every sum in range.

        Returns:
            A `Summary`, and the factors: s and w as the rows of a (2, n) array of H's dtype.
        """

    def bfgs_update(self, H: Array, factors: Array) -> None:
        """Add s wᵀ + w sᵀ to H, giving an entry and its mirror image the same bits."""


BFGS = Family[Bfgs]("bfgs")

if TYPE_CHECKING:
    from fastopt_kernels.cpu import bfgs as cpu
    from fastopt_kernels.cuda import bfgs as cuda
    from fastopt_kernels.generic import bfgs as generic

    _BACK_ENDS: tuple[Bfgs, ...] = (generic, cpu, cuda)
