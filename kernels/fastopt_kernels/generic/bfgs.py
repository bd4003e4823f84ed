"""The dense inverse BFGS update."""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently, namespace, to_host
from fastopt_kernels.formulas.bfgs import entry_bound
from fastopt_kernels.generic.sums import euclidean_norm
from fastopt_kernels.interface.bfgs import LARGEST_SHIFT, NEAR_LIMIT, PRECISION, DenseSummary

_BANDS = 32  # H is updated a band of rows at a time, so that no temporary is nearly as large.
_SMALLEST_BAND = 1 << 12


@ieee_silently
def dense_product(H: Array, v: Array) -> Array:
    return H @ v


@ieee_silently
def bfgs_factors(H: Array, s: Array, y: Array, grad: Array) -> tuple[DenseSummary, Array]:
    return factors_from_product(H.diagonal(), H @ y, s, y, grad, _looks_valid(H))


@ieee_silently
def factors_from_product(
    diagonal: Array, Hy: Array, s: Array, y: Array, grad: Array, valid: Array = True
) -> tuple[DenseSummary, Array]:
    xp = namespace(s)
    finite = xp.isfinite(s).all() & xp.isfinite(y).all() & xp.isfinite(grad).all()
    exponents = xp.frexp(abs(s).max())[1] + xp.frexp(abs(y).max())[1]
    shift = xp.clip(-(exponents // 2), -LARGEST_SHIFT, LARGEST_SHIFT)
    s, y, u = (xp.ldexp(vector.astype("float64"), shift) for vector in (s, y, Hy))
    sy, yu = s @ y, y @ u
    w = (0.5 * (1 + yu / sy) * s - u) / sy

    eps, tiny, margin, _ = PRECISION[diagonal.dtype]
    old, growth = diagonal.astype("float64"), 2 * s * w
    old_terms = (old * y * y).sum() + abs(yu)
    terms = old_terms + 2 * euclidean_norm(s * y) * euclidean_norm(w * y)
    cover = 2 * s.size**0.5 * eps * xp.maximum(growth, 0)
    new = old + growth
    new += cover + xp.where(NEAR_LIMIT * eps * old_terms > sy, eps, 0.0) * new
    resolved = (margin * eps * terms <= sy) & ((margin * cover > old).sum() < 2)
    resolved &= (new >= tiny).all()
    valid = (yu >= 0) & valid
    bound = entry_bound(abs(old).max(), abs(s).max(), abs(w).max())
    summary: tuple[Array, ...] = (finite, sy, s @ s, euclidean_norm(grad), bound, valid, resolved)
    numbers = xp.stack([number.astype("float64") for number in summary])
    return DenseSummary(*to_host(numbers).tolist()), xp.stack([s, w, new]).astype(diagonal.dtype)


@ieee_silently
def bfgs_update(H: Array, factors: Array) -> None:
    s, w, diagonal = factors
    height = max(len(H) // _BANDS, _SMALLEST_BAND // len(H), 1)
    for start in range(0, len(H), height):
        band = slice(start, start + height)
        H[band] += s[band, None] * w + w[band, None] * s
    rows = namespace(H).arange(len(H))
    H[rows, rows] = diagonal


def _looks_valid(H: Array) -> Array:
    diagonal, asymmetry = H.diagonal().astype("float64"), PRECISION[H.dtype].asymmetry
    roots, valid = namespace(H).sqrt(diagonal), (diagonal > 0).all()
    first = H[:, 0], H[0], roots * roots[0]
    beside = H.diagonal(-1), H.diagonal(1), roots[1:] * roots[:-1]
    for below, above, size in (first, beside):
        invalid = (abs(below - above) > asymmetry * size) | (abs(below) > (1 + asymmetry) * size)
        valid = valid & ~invalid.any()
    return valid
