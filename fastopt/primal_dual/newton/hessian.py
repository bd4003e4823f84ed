"""The Newton system, and its solution by preconditioned conjugate gradients."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastopt.primal_dual.newton.columns import dot
from fastopt.primal_dual.newton.differences import Differences
from fastopt.primal_dual.newton.predictors import Predictors
from fastopt_kernels.arrays import Array

Preconditioner = Callable[[Array], Array]
"""Multiplies by a positive definite guess at the Hessian's inverse."""


@dataclass
class Hessian:
    """H = AᵀWA + DᵀJD + damping·diag(masses), where J is diag(stiffness) − ssᵀ in each block.

    Attributes:
        weights: The diagonal of W, or None for ones.
        masses: A positive guess at the diagonal of AᵀWA.
        softening: s, along which a group's norm is flat. None if every block is one row.
    """

    A: Predictors
    D: Differences
    weights: Array | None
    masses: Array
    damping: float
    stiffness: Array
    softening: Array | None

    def bend(self, u: Array) -> Array:
        """Ju."""
        D, s = self.D, self.softening
        if s is None:
            return self.stiffness * u
        return self.stiffness * u - s * D.on_rows(D.sum_by_block(s * u))


class Direction(NamedTuple):
    """A step d, with Ad and AᵀWAd, and whether it solves the system as well as was asked."""

    step: Array
    image: Array
    normal: Array
    solved: bool


def conjugate_gradients(
    H: Hessian, target: Array, precondition: Preconditioner, share: float, most: int, noise: Array
) -> Direction:
    """Solve Hd = target, until the residual has fallen to `share` of itself or to `noise`.

    The products are with A itself. So they mend what a factor of AᵀA has lost to rounding, when
    columns are nearly collinear.
    """
    A, D, ridge = H.A, H.D, H.damping * H.masses
    step, image, normal = np.zeros(A.size), np.zeros(A.n), np.zeros(A.size)
    residual, search = target, precondition(target)
    size = dot(residual, search)
    enough = share * share * size
    for _ in range(most):
        z, by_loss = A.normal(search, H.weights)
        u = D.apply(search)
        bent, damped = H.bend(u), ridge * search
        # Unlike ⟨search, H·search⟩, this sum keeps its digits where H is nearly singular.
        curvature = dot(z, z if H.weights is None else H.weights * z)
        curvature += dot(u, bent) + dot(search, damped)
        if not (curvature > 0 and size > 0):
            break
        length = size / curvature
        step += length * search
        image += length * z
        normal += length * by_loss
        residual = residual - length * (by_loss + D.adjoint(bent) + damped)
        if (abs(residual) <= noise).all():
            break
        guess = precondition(residual)
        size, before = dot(residual, guess), size
        if size <= enough:
            break
        search = guess + size / before * search
    else:
        return Direction(step, image, normal, solved=False)
    return Direction(step, image, normal, solved=True)
