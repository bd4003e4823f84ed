"""A packed triangle, a band of rows at a time, so that no temporary is nearly as large."""

from __future__ import annotations

from collections.abc import Iterator

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.formulas.bfgs import updated_entry
from fastopt_kernels.interface.packed import Triangle, row_start

_BANDS = 64
_SMALLEST_BAND = 1 << 12


@ieee_silently
def packed_pass(H: Triangle, factors: Array, V: Array) -> Array:
    xp, n = namespace(V), H.diagonal.size
    if len(factors):
        s, w, _ = factors
        for first, end in _bands(n):
            rows = xp.arange(first, end)
            entries = xp.arange(row_start(first), row_start(end))
            i = rows[xp.searchsorted(row_start(rows), entries, side="right") - 1]
            j = entries - row_start(i)
            H.lower[row_start(first) : row_start(end)] += s[i] * w[j] + w[i] * s[j]
    products, wide = xp.empty(V.shape), V.astype("float64")
    for first, end in _bands(n):
        band = _rows(H, first, end).astype("float64", copy=False)
        for product, v in zip(products, wide, strict=True):
            product[first:end] = band @ v
    return products


@ieee_silently
def updated_product(diagonal: Array, factors: Array, v: Array, Hv: Array, out: Array) -> None:
    s, w, new = factors.astype("float64")
    out[...] = updated_entry(Hv, v, s, w, new - diagonal, (s * v).sum(), (w * v).sum())


def unpack_rows(H: Triangle, first_row: int, out: Array) -> None:
    for first, end in _bands(len(out)):
        out[first:end] = _rows(H, first_row + first, first_row + end)


def _bands(rows: int) -> Iterator[tuple[int, int]]:
    height = max(rows // _BANDS, _SMALLEST_BAND // max(rows, 1), 1)
    return ((first, min(first + height, rows)) for first in range(0, rows, height))


def _rows(H: Triangle, first: int, end: int) -> Array:
    if not H.lower.size:
        return H.diagonal[None]
    xp = namespace(H.lower)
    i, j = xp.arange(first, end)[:, None], xp.arange(H.diagonal.size)
    entries = xp.where(i == j, 0, row_start(xp.maximum(i, j)) + xp.minimum(i, j))
    return xp.where(i == j, H.diagonal, H.lower[entries])
