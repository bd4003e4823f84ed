"""An approximate inverse Hessian as a dense matrix, for callers whose arrays are checked."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastopt._backend import backend_for
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.buffers import OwnsBuffers, read_like
from fastopt.quasi_newton.status import STATUSES, UpdateStatus
from fastopt_kernels.arrays import LARGEST, Array, is_device_array
from fastopt_kernels.formulas.pairs import UPDATED, pair_status
from fastopt_kernels.interface.bfgs import DENSE, Bfgs, DenseSummary


class DenseInverse(OwnsBuffers):
    """An (n, n) matrix H under BFGS updates, from I. Vectors are contiguous and of its dtype.

    Args:
        xp: NumPy or CuPy.
    """

    def __init__(self, xp: Any, n: int, dtype: DTypeLike) -> None:
        self.matrix = xp.eye(n, dtype=dtype)

    def update(self, s: Array, y: Array, grad: Array | None = None) -> UpdateStatus:
        return update_matrix(self._kernels(), self.matrix, s, y, grad)

    def apply(self, v: Array, out: Array) -> None:
        """Write H v to `out`."""
        out[...] = self._kernels().dense_product(self.matrix, v)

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
        self.matrix = read_like(saved, key, self.matrix)

    def _kernels(self) -> Bfgs:
        return DENSE.on(backend_for(on_device=is_device_array(self.matrix)))


def update_matrix(kernels: Bfgs, H: Array, s: Array, y: Array, grad: Array | None) -> UpdateStatus:
    """Judge a pair, and update H with it if it passes. This waits for a device once."""
    if not len(H):
        return UpdateStatus.NONPOSITIVE_CURVATURE
    pair, factors = kernels.bfgs_factors(H, s, y, s[:0] if grad is None else grad)
    if status := status_of(pair, H.dtype):
        kernels.bfgs_update(H, factors)
    return status


def status_of(pair: DenseSummary, dtype: np.dtype[Any]) -> UpdateStatus:
    fits = pair.bound <= LARGEST[dtype]
    if (status := pair_status(pair.finite, pair.sy, pair.ss, pair.grad_norm, fits)) != UPDATED:
        return STATUSES[status]
    if not pair.valid:
        return UpdateStatus.INVALID_MATRIX
    return UpdateStatus.UPDATED if pair.resolved else UpdateStatus.ILL_CONDITIONED


def by_rows(symmetric: Array) -> Array:
    """A symmetric matrix in Fortran order is its own transpose, which the fused kernels take."""
    flags = symmetric.flags
    return symmetric.T if flags.f_contiguous and not flags.c_contiguous else symmetric
