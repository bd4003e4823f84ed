"""What the certificate needs when columns are nearly collinear, and float64 alone would mislead it.

Their coefficients are then huge and cancel in Ax, whose rounding can exceed the residuals. And a
gradient that looks like rounding can hide a long way down, along the columns' small differences.
"""

import math
from typing import Any

import numpy as np

from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.newton.columns import bands
from fastopt.primal_dual.newton.predictors import Predictors
from fastopt_kernels.arrays import Array

_HALF_GRID = 2.0**-25  # Two multiples of it, below 1, have an exact product with bits to spare.
# These are singular values of columns of length 1.
_COLLINEAR = 2e-14  # Below it, the columns differ only by the data's own rounding.
_WEAK = 1e-6  # Above it, a gradient of rounding's size hides nothing.
_FEW_COLUMNS, _MOST_WORK = 100, 1e9  # More columns are examined only if n·k² is within this.


def exact_scores(A: Predictors, loss: Loss, x: Array, heavy: Array) -> Array:
    """The scores of x, with some 20 more bits in the terms of the unknowns with these indices.

    Each factor is split into a part on a coarse grid and the rest (Ozaki, Ogita, Oishi and Rump,
    2012). The coarse parts' products, and all sums of them, are exact.
    """
    source, columns, light = A.source, A.chosen[heavy], x.copy()
    light[heavy] = 0
    scales = _power_of_two_above(A.given_norms[heavy])
    terms = x[heavy] * scales
    coarse_terms = _rounded(terms, _HALF_GRID * _power_of_two_above(abs(terms).sum()))

    def product(rows: Any) -> Array:
        """Its coarse part, above its small remainder."""
        scaled = rows * (1 / scales)
        if isinstance(scaled, np.ndarray):
            coarse = _rounded(scaled, _HALF_GRID)
        else:
            coarse = scaled.copy()
            coarse.data = _rounded(scaled.data, _HALF_GRID)
        remainder = coarse @ (terms - coarse_terms) + (scaled - coarse) @ terms
        return np.array([np.ravel(coarse @ coarse_terms), np.ravel(remainder)])

    pieces = bands(A.n, 1 if A.source.sparse else heavy.size)
    parts = np.hstack([product(source.take(rows, columns, as_given=True)) for rows in pieces])
    if A.intercept:
        parts -= product(source.moments.means[None, columns])
    return loss.scores(parts[0]) + parts[1] + A.apply(light)


def weak_directions(A: Predictors) -> Array:
    """Rows W, for the directions in which A is nearly singular.

    From a point with gradient g, moving along them lowers ½‖Ax − b‖² by ½‖Wg‖². They come from a
    QR factor, since AᵀA has lost them.
    """
    norms, none = A.given_norms, np.zeros((0, A.size))
    if A.size > _FEW_COLUMNS and A.n * A.size**2 > _MOST_WORK:
        return none
    if np.linalg.eigvalsh(A.gram(None) / norms / norms[:, None])[0] > _WEAK**2:
        return none
    triangle: Array = none
    for rows in bands(A.n, A.size, fewest_rows=4 * A.size):
        triangle = np.linalg.qr(np.vstack([triangle, A.dense_rows(rows) / norms]), mode="r")
    _, values, directions = np.linalg.svd(triangle, full_matrices=False)
    weak = (values > _COLLINEAR * math.sqrt(A.size / 2)) & (values < _WEAK)
    return directions[weak] / values[weak, None] / norms


def _power_of_two_above(values: Array) -> Array:
    return np.ldexp(1.0, np.frexp(values)[1])


def _rounded(values: Array, grid: float) -> Array:
    return np.rint(values / grid) * grid
