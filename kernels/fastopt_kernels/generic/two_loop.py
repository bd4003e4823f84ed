"""The L-BFGS product from bare pairs. Each of the two loops is a few matrix products."""

from __future__ import annotations

import math

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.generic.lbfgs import two_loop_product
from fastopt_kernels.generic.rows import Rows
from fastopt_kernels.interface.two_loop import AUTOMATIC


@ieee_silently
def lbfgs_hv(S: Array, Y: Array, v: Array, gamma: float) -> Array:
    xp = namespace(v)
    m, n = S.shape
    S, Y = S.astype("float64", copy=False), Y.astype("float64", copy=False)
    R = S @ Y.T
    sy, ss, yy = R.diagonal(), xp.einsum("ij,ij->i", S, S), xp.einsum("ij,ij->i", Y, Y)
    usable = ((sy > 0) & xp.isfinite(ss) & xp.isfinite(yy) & xp.isfinite(1 / sy)).all()
    initial: float | Array = gamma
    if gamma == AUTOMATIC:
        ratio = sy[-1] / yy[-1]
        usable, initial = usable & xp.isfinite(ratio) & (ratio > 0), ratio

    inverse = xp.zeros((m, m), "float64")  # That of R's upper triangle.
    for j in range(m):
        inverse[:j, j] = -(inverse[:j, :j] @ R[:j, j]) / sy[j]
        inverse[j, j] = 1 / sy[j]

    V = v.reshape(n, v.size // n)
    out = two_loop_product(Rows(S), Rows(Y), inverse, sy, initial, V, xp.matmul)
    out *= xp.where(usable, 1.0, math.nan)
    return out.reshape(v.shape).astype(v.dtype, copy=False)
