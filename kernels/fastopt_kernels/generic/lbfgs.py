"""L-BFGS in compact form. Every back end takes its products with matrices from here, for BLAS."""

from __future__ import annotations

from collections.abc import Callable

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.generic.sums import euclidean_norm
from fastopt_kernels.interface.lbfgs import Placement, Ring


@ieee_silently
def lbfgs_border(
    ring: Ring, count: int, slot: int, s: Array, y: Array, grad: Array, v: Array
) -> tuple[Array, Array, Array]:
    xp = namespace(s)
    finite = xp.isfinite(s).all() & xp.isfinite(y).all() & xp.isfinite(grad).all()
    dots = (ring.rows[: 2 * count] @ y).astype("float64")
    dots[2 * slot : 2 * slot + 2] = 0
    border = xp.stack([ring.inverse[:count, :count] @ dots[0::2], dots[1::2]])
    border[:, slot : slot + 1] = 0
    s, y = s.astype("float64", copy=False), y.astype("float64", copy=False)
    sums = [s @ y, s @ s, y @ y, euclidean_norm(grad), abs(border).sum()]
    return xp.stack([finite.astype("float64"), *sums]), border, None


@ieee_silently
def lbfgs_store(ring: Ring, placement: Placement, s: Array, y: Array, border: Array) -> None:
    slot, scale, sy, yy = placement
    count = border.shape[1]
    ring.rows[2 * slot] = s.astype("float64", copy=False) * scale
    ring.rows[2 * slot + 1] = y.astype("float64", copy=False) * scale
    ring.inverse[slot, :count] = 0
    ring.inverse[:count, slot] = -(border[0] * scale) / sy
    ring.inverse[slot, slot] = 1 / sy
    ring.gram[slot, :count] = ring.gram[:count, slot] = border[1] * scale
    ring.gram[slot, slot] = yy
    ring.curvature[slot] = sy


def lbfgs_product(ring: Ring, count: int, gamma: float, scale: float, v: Array, out: Array) -> None:
    matrix_product(ring, count, gamma, scale, v[:, None], out[:, None])


def lbfgs_finish_product(
    ring: Ring,
    count: int,
    slot: int,
    learnt: Array,
    gamma: float,
    scale: float,
    v: Array,
    out: Array,
) -> None:
    lbfgs_product(ring, count, gamma, scale, v, out)


@ieee_silently
def matrix_product(
    ring: Ring,
    count: int,
    gamma: float | Array,
    scale: float,
    V: Array,
    out: Array,
    matmul: Callable[..., Array] | None = None,
) -> None:
    """Write scale · H V to `out`. Both are (n, p), with any strides, and `gamma` may be 0-d."""
    xp = namespace(V)
    matmul = matmul or xp.matmul
    rows, inverse = ring.rows[: 2 * count], ring.inverse[:count, :count]
    dots = matmul(rows, V).astype("float64", copy=False)
    Z = matmul(inverse, dots[0::2])
    middle = gamma * (matmul(ring.gram[:count, :count], Z) - dots[1::2])
    middle += ring.curvature[:count, None] * Z
    weights = xp.empty(dots.shape, V.dtype)
    weights[0::2], weights[1::2] = scale * matmul(inverse.T, middle), -scale * gamma * Z
    matmul(rows.T, weights, out=out)
    factor = scale * gamma
    out += V if isinstance(factor, float) and factor == 1 else factor * V
