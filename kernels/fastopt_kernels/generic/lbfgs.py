"""L-BFGS in compact form. Every back end takes its products with matrices from here, for BLAS."""

from __future__ import annotations

import math
from collections.abc import Callable

from fastopt_kernels.arrays import LARGEST, Array, ieee_silently, namespace, to_host
from fastopt_kernels.formulas.pairs import UPDATED, judge_for_ring, row_factor
from fastopt_kernels.generic.rows import Rows
from fastopt_kernels.generic.sums import euclidean_norm
from fastopt_kernels.interface.lbfgs import Ring


@ieee_silently
def lbfgs_update(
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
    xp, narrow = namespace(s), ring.rows.itemsize < s.itemsize
    finite = xp.isfinite(s).all() & xp.isfinite(y).all() & xp.isfinite(grad).all()
    if narrow:
        s, y = _to_float32_digits(s), _to_float32_digits(y)
    dots = stored_rows(ring, slice(2 * count)).times(y[:, None], xp.matmul)[:, 0].astype("float64")
    dots[2 * slot : 2 * slot + 2] = 0
    border = xp.stack([ring.inverse[:count, :count] @ dots[0::2], dots[1::2]])
    border[:, slot : slot + 1] = 0
    s, y = s.astype("float64", copy=False), y.astype("float64", copy=False)
    numbers = [
        finite.astype("float64"),
        s @ y,
        s @ s,
        y @ y,
        euclidean_norm(grad),
        abs(border).sum(),
    ]
    sums = tuple(to_host(xp.stack(numbers)).tolist())
    status, gamma, scale, sy, yy = judge_for_ring(sums, gamma, LARGEST[v.dtype], narrow)
    if status != UPDATED:
        return status, math.nan, math.nan

    for row, vector, squares in ((2 * slot, s, sums[2]), (2 * slot + 1, y, sums[3])):
        factor = row_factor(squares, scale, narrow)
        ring.rows[row], ring.scales[row] = vector * factor, scale / factor
    ring.inverse[slot, :count] = 0
    ring.inverse[:count, slot] = -(border[0] * scale) / sy
    ring.inverse[slot, slot] = 1 / sy
    ring.gram[slot, :count] = ring.gram[:count, slot] = border[1] * scale
    ring.gram[slot, slot] = yy
    ring.curvature[slot] = sy
    if v.size:
        lbfgs_product(ring, max(count, slot + 1), gamma, v, out)
    return status, gamma, yy / sy


def _to_float32_digits(vector: Array) -> Array:
    xp = namespace(vector)
    fraction, exponent = xp.frexp(vector)
    return xp.ldexp(fraction.astype("float32").astype("float64"), exponent)


def stored_rows(ring: Ring, which: slice) -> Rows:
    return Rows(ring.rows[which], ring.scales[which])


def lbfgs_product(ring: Ring, count: int, gamma: float, v: Array, out: Array) -> None:
    compact_product(ring, count, gamma, v[:, None], out[:, None], namespace(v).matmul)


@ieee_silently
def compact_product(
    ring: Ring, count: int, gamma: float, V: Array, out: Array, matmul: Callable[..., Array]
) -> None:
    """Write H V to `out`. Both are (n, p), with any strides. If γ is 1, no copy of V is made."""
    rows, inverse = stored_rows(ring, slice(2 * count)), ring.inverse[:count, :count]
    dots = rows.times(V, matmul).astype("float64", copy=False)
    Z = matmul(inverse, dots[0::2])
    middle = gamma * (matmul(ring.gram[:count, :count], Z) - dots[1::2])
    middle += ring.curvature[:count, None] * Z
    weights = namespace(V).empty(dots.shape, V.dtype)
    weights[0::2], weights[1::2] = matmul(inverse.T, middle), -gamma * Z
    rows.combined(weights, out, matmul)
    out += V if gamma == 1 else gamma * V


@ieee_silently
def two_loop_product(
    S: Rows,
    Y: Rows,
    inverse: Array,
    curvature: Array,
    gamma: float | Array,
    V: Array,
    matmul: Callable[..., Array],
) -> Array:
    """H V in float64, by the two-loop recursion with each loop as matrix products.

    `inverse` and `curvature` are as in a `Ring`. V is projected before γ scales it, so a result
    far smaller than γ V keeps its digits.
    """
    xp, V = namespace(V), V.astype("float64", copy=False)
    Z = matmul(inverse, S.times(V, matmul))
    product = Y.combined(-Z, xp.empty(V.shape), matmul)
    product += V
    product *= gamma
    middle = curvature[:, None] * Z - Y.times(product, matmul)
    product += S.combined(matmul(inverse.T, middle), xp.empty(V.shape), matmul)
    return product
