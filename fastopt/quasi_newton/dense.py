"""An approximate inverse Hessian as a dense matrix, for callers whose arrays are checked."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numpy.typing import DTypeLike

from fastopt._backend import backend_for
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.buffers import OwnsBuffers, read_like
from fastopt.quasi_newton.status import STATUSES, UpdateStatus
from fastopt_kernels.arrays import (
    LARGEST,
    Array,
    ieee_silently,
    is_device_array,
    namespace,
    to_host,
)
from fastopt_kernels.formulas.pairs import UPDATED, pair_status
from fastopt_kernels.interface.bfgs import BFGS, PRECISION, Bfgs, DenseSummary

_SOFTENINGS = (2.0, 8.0)  # As multiples of the least that could suffice.


class DenseInverse(OwnsBuffers):
    """An (n, n) matrix H under BFGS updates. Vectors must be contiguous and of its dtype.

    Args:
        xp: NumPy or CuPy.
        scaled: Start from (s·y / y·y) I for the first pair, instead of I.
    """

    def __init__(self, xp: Any, n: int, dtype: DTypeLike, *, scaled: bool) -> None:
        self.matrix = xp.eye(n, dtype=dtype)
        self.is_empty = True
        self._scaled = scaled

    def clear(self) -> None:
        self.matrix[...] = 0
        self._set_diagonal(1.0)
        self.is_empty = True

    def update(self, s: Array, y: Array, grad: Array | None = None) -> UpdateStatus:
        """Offer a pair. One too extreme for the dtype is taken in as nearly as H can hold it."""
        if self.is_empty and self._scaled:
            gamma = _inverse_curvature(s, y)
            self._set_diagonal(gamma if 0 < gamma <= LARGEST[self.matrix.dtype] else 1.0)
        status = update_matrix(self._kernels(), self.matrix, s, y, grad)
        for strength in _SOFTENINGS:
            if status is UpdateStatus.ILL_CONDITIONED:
                softened = _softened(self.matrix, s, y, strength)
                status = update_matrix(self._kernels(), self.matrix, *softened, grad)
        self.is_empty &= not status
        return status

    def apply(self, v: Array, out: Array) -> None:
        """Write H v to `out`."""
        out[...] = self._kernels().dense_product(self.matrix, v)

    def update_and_apply(self, s: Array, y: Array, v: Array, out: Array) -> UpdateStatus:
        status = self.update(s, y)
        self.apply(v, out)
        return status

    def apply_to_matrix(self, V: Array, out: Array, matmul: Callable[..., Array]) -> None:
        """Write H V to `out`. Both are (n, p), so for V H pass both transposed."""
        if out.flags.c_contiguous:
            matmul(self.matrix, V, out)
        else:
            matmul(V.T, self.matrix, out.T)

    def state(self) -> Array:
        return self.matrix.copy()

    def load(self, saved: SavedFields, key: str) -> None:
        """Take over the `state()` that was saved under this key."""
        self.matrix, self.is_empty = read_like(saved, key, self.matrix), False

    def _kernels(self) -> Bfgs:
        return BFGS.on(backend_for(on_device=is_device_array(self.matrix)))

    @ieee_silently
    def _set_diagonal(self, value: float) -> None:
        self.matrix.reshape(-1)[:: len(self.matrix) + 1] = value


def update_matrix(kernels: Bfgs, H: Array, s: Array, y: Array, grad: Array | None) -> UpdateStatus:
    """Judge a pair, and update H with it if it passes. This waits for a device once."""
    if not len(H):
        return UpdateStatus.NONPOSITIVE_CURVATURE
    numbers, factors = kernels.bfgs_factors(H, s, y, s[:0] if grad is None else grad)
    pair = DenseSummary(*to_host(numbers).tolist())
    fits = pair.bound <= LARGEST[H.dtype]
    if (status := pair_status(pair.finite, pair.sy, pair.ss, pair.grad_norm, fits)) != UPDATED:
        return STATUSES[status]
    if not pair.valid:
        return UpdateStatus.INVALID_MATRIX
    if not pair.resolved:
        return UpdateStatus.ILL_CONDITIONED
    kernels.bfgs_update(H, factors)
    return UpdateStatus.UPDATED


def by_rows(symmetric: Array) -> Array:
    """A symmetric matrix in Fortran order is its own transpose, which the fused kernels take."""
    flags = symmetric.flags
    return symmetric.T if flags.f_contiguous and not flags.c_contiguous else symmetric


@ieee_silently
def _softened(H: Array, s: Array, y: Array, strength: float) -> tuple[Array, Array]:
    """The pair, with its curvature bounded both ways, relative to the diagonal of H.

    Skipping it instead would leave H wrong in the very direction where it is most wrong.
    """
    precision, diagonal = PRECISION[H.dtype], H.diagonal()
    share = strength * precision.margin * precision.eps
    return s + share * diagonal * y, y + 2 * math.sqrt(len(H)) * share * s / diagonal


@ieee_silently
def _inverse_curvature(s: Array, y: Array) -> float:
    wide = y.astype("float64")
    sy, yy = to_host(namespace(y).stack([(wide * s).sum(), (wide * wide).sum()])).tolist()
    return float(sy / yy) if yy else math.inf
