"""L-BFGS from a diagonal matrix instead of γI, for variables on very different scales.

Beside a bound at 0, x log x has a curvature of 1/x, which differs between variables by more than a
few pairs can learn. With sums over the pairs, Dᵢ = √(Σ sᵢ² / Σ yᵢ²) is the diagonal that minimises
Σ (s·D⁻¹s + y·Dy), and so comes nearest to D y = s.
"""

from fastopt.quasi_newton.limited import LimitedInverse
from fastopt_kernels.arrays import Array, ieee_silently, namespace

# An iteration with a diagonal costs a few plain ones. It must fit the pairs so many times better.
_LEAST_GAIN = 1.5


@ieee_silently
def is_worth_scaling(inverse: LimitedInverse) -> bool:
    ss, yy = (rows.column_squares() for rows in inverse.pairs())
    return bool((ss.sum() * yy.sum()) ** 0.5 > _LEAST_GAIN * ((ss * yy) ** 0.5).sum())


@ieee_silently
def apply_scaled(inverse: LimitedInverse, v: Array, out: Array) -> None:
    """Write H v to `out`, for the H that starts from D. A variable that has not moved keeps γ."""
    xp = namespace(v)
    ss, yy = (rows.column_squares() for rows in inverse.pairs())
    diagonal = xp.sqrt(ss) / xp.sqrt(yy)
    diagonal = xp.where(xp.isfinite(diagonal) & (diagonal > 0), diagonal, inverse.gamma)
    s, y = inverse.newest_pair()
    diagonal *= (s * y).sum() / (diagonal * y * y).sum()
    out[...] = inverse.two_loop(diagonal[:, None], v[:, None], xp.matmul)[:, 0]
