"""The L-BFGS product from bare pairs. Each of the two loops is a few matrix products."""

from __future__ import annotations

import math

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.generic.lbfgs import two_loop_product
from fastopt_kernels.interface.lbfgs import Ring
from fastopt_kernels.interface.two_loop import AUTOMATIC


@ieee_silently
def lbfgs_hv(S: Array, Y: Array, v: Array, gamma: float) -> Array:
    xp = namespace(v)
    m, n = S.shape
    rows = xp.empty((2 * m, n), "float64")
    rows[0::2], rows[1::2] = S, Y
    S, Y = rows[0::2], rows[1::2]
    sy, ss, yy = (S * Y).sum(axis=1), (S * S).sum(axis=1), (Y * Y).sum(axis=1)
    usable = ((sy > 0) & xp.isfinite(ss) & xp.isfinite(yy) & xp.isfinite(1 / sy)).all()
    initial: float | Array = gamma
    if gamma == AUTOMATIC:
        ratio = sy[-1] / yy[-1]
        usable, initial = usable & xp.isfinite(ratio) & (ratio > 0), ratio

    R, inverse = S @ Y.T, xp.zeros((m, m), "float64")
    for j in range(m):
        inverse[:j, j] = -(inverse[:j, :j] @ R[:j, j]) / sy[j]
        inverse[j, j] = 1 / sy[j]

    V = v.reshape(n, v.size // n).astype("float64", copy=False)
    out = xp.empty(V.shape, "float64")
    two_loop_product(Ring(rows, inverse, None, sy), m, initial, V, out, xp.matmul)
    out *= xp.where(usable, 1.0, math.nan)
    return out.reshape(v.shape).astype(v.dtype, copy=False)
