"""An operator's spectral norm, from which the step sizes follow, and its columns' norms."""

import math
from collections.abc import Callable

import numpy as np

from fastopt.primal_dual.losses import Quadratic
from fastopt.primal_dual.operators import Operator
from fastopt_kernels.arrays import Array

_FEWEST_STEPS, _MOST_STEPS = 16, 200
_SETTLED = 1e-3
_MARGIN = 1.02  # The estimate is from below.
_PROBES = 4
_ROUNDING = 1e-12  # A spread below this share of the mean is the product's own error.


def spectral_norm(operator: Operator) -> float:
    """‖M‖ with a safety margin, by Lanczos's method on MᵀM from a fixed Gaussian vector.

    Its space contains the power method's iterate, so it is never the worse of the two, and on
    random matrices it needs about a fifth of the products. Overflow gives infinity.
    """
    context, columns = operator.context, operator.columns
    towards_zero = Quadratic(context.xp.zeros(len(operator.rows.indices)))
    whole = np.random.default_rng(0).standard_normal(columns.total)
    vector = context.xp.asarray(whole[columns.indices] / math.sqrt((whole * whole).sum()))
    previous, beta, largest = vector, 0.0, 0.0
    alphas: list[float] = []
    betas: list[float] = []
    for step in range(1, _MOST_STEPS + 1):
        residual = operator.evaluate(vector, towards_zero).gradient - beta * previous
        alphas += context.dots((residual, vector))
        residual -= alphas[-1] * vector
        beta = math.sqrt(context.dots((residual, residual))[0])
        if not math.isfinite(beta):
            return math.inf
        exhausted = beta <= 1e-12 * max(alphas)
        if exhausted or step >= _FEWEST_STEPS - 1:
            tridiagonal = np.diag(alphas) + np.diag(betas, -1)
            before, largest = largest, float(np.linalg.eigvalsh(tridiagonal)[-1])
            if exhausted or largest - before <= _SETTLED * largest:
                break
        betas.append(beta)
        previous, vector = vector, residual / beta
    return _MARGIN * math.sqrt(max(largest, 0.0))


def squared_column_norms(operator: Operator, adjoint: Callable[[Array], Array]) -> Array:
    """Rough ones, mostly within a factor of 4: the mean square of Mᵀξ over a few Gaussian ξ."""
    rng, rows, xp = np.random.default_rng(1), operator.rows, operator.context.xp
    probes = (xp.asarray(rng.standard_normal(rows.total)[rows.indices]) for _ in range(_PROBES))
    return sum(xp.square(adjoint(probe)) for probe in probes) / _PROBES


def column_norms_and_offsets(design: Operator) -> tuple[Array, Array]:
    """Each column's norm, and its mean over its spread, both rough and squared.

    A constant column is an intercept, and has no offset.
    """
    xp, n = design.context.xp, design.rows.total
    origin = xp.zeros(len(design.columns.indices))

    def pull(targets: Array) -> Array:
        # −Aᵀξ is taken as a gradient, whose bits, unlike BLAS's, do not depend on the threads.
        return design.evaluate(origin, Quadratic(targets)).gradient

    spreads2 = squared_column_norms(design, lambda probe: pull(probe - probe.mean()))
    means2 = xp.square(pull(xp.ones(n))) / n
    varies = spreads2 > _ROUNDING**2 * means2
    return spreads2 + means2, means2 / xp.where(varies, spreads2, math.inf)
