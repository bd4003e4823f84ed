"""The dense inverse BFGS update."""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.generic.sums import euclidean_norm
from fastopt_kernels.interface.bfgs import LARGEST_SHIFT

_BANDS = 32  # H is updated a band of rows at a time, so that no temporary is nearly as large.
_SMALLEST_BAND = 1 << 12


@ieee_silently
def dense_product(H: Array, v: Array) -> Array:
    return H @ v


@ieee_silently
def bfgs_factors(H: Array, s: Array, y: Array, grad: Array) -> tuple[Array, Array]:
    xp = namespace(H)
    finite = xp.isfinite(s).all() & xp.isfinite(y).all() & xp.isfinite(grad).all()
    exponents = xp.frexp(abs(s).max())[1] + xp.frexp(abs(y).max())[1]
    shift = xp.clip(-(exponents // 2), -LARGEST_SHIFT, LARGEST_SHIFT)
    s, y, u = (xp.ldexp(vector.astype("float64"), shift) for vector in (s, y, H @ y))
    sy = s @ y
    w = (0.5 * (1 + y @ u / sy) * s - u) / sy
    largest_s, largest_w = abs(s).max(), abs(w).max()
    # A positive definite matrix has its largest entry on the diagonal.
    bound = abs(H.diagonal()).max() + 2 * largest_s * largest_w + largest_s + largest_w
    summary = xp.stack([finite.astype("float64"), sy, s @ s, euclidean_norm(grad), bound])
    return summary, xp.stack([s, w]).astype(H.dtype)


@ieee_silently
def bfgs_update(H: Array, factors: Array) -> None:
    s, w = factors
    height = max(len(H) // _BANDS, _SMALLEST_BAND // len(H), 1)
    for start in range(0, len(H), height):
        band = slice(start, start + height)
        H[band] += s[band, None] * w + w[band, None] * s
