"""An approximate inverse Hessian as one triangle, for callers whose arrays are checked."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastopt._atomic import uninterrupted
from fastopt._backend import backend_for
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.buffers import OwnsBuffers
from fastopt.quasi_newton.dense import status_of
from fastopt.quasi_newton.status import UpdateStatus
from fastopt_kernels.arrays import (
    LARGEST,
    Array,
    ieee_silently,
    is_device_array,
    namespace,
    to_host,
)
from fastopt_kernels.generic.sums import euclidean_norm
from fastopt_kernels.interface import Family, Kernels
from fastopt_kernels.interface.bfgs import DENSE, PRECISION
from fastopt_kernels.interface.packed import PACKED, Triangle, row_start

_MOST_IN_ONE_PASS = 8  # More vectors than this are worth unpacking H for BLAS.
_BAND_HEIGHT = 128
_NO_HOLD = contextlib.nullcontext()


class PackedInverse(OwnsBuffers):
    """Dense BFGS from γI. An update sets the diagonal, and leaves the rest to the next pass over H.

    No result depends on when that pass comes. Vectors must be contiguous, of shape (n,) and of
    `dtype`, and the triangle's device must be the current one.

    Args:
        xp: NumPy or CuPy.
        fixed_gamma: γ, or None for s·y / y·y of the first pair.

    Attributes:
        count: How many pairs H has taken in.
        is_empty: Whether H is still γI. The triangle's diagonal then means nothing.
    """

    UPDATES_WHOLE = True  # Even if the caller has not held Ctrl-C back.

    def __init__(self, xp: Any, n: int, dtype: DTypeLike, fixed_gamma: float | None = None) -> None:
        self.n, self.fixed_gamma = n, fixed_gamma
        self.dtype: np.dtype[Any] = np.dtype(dtype)
        self.triangle = Triangle(xp.zeros(row_start(n), dtype), xp.ones(n, dtype))
        self._no_vectors = xp.empty((0, n), dtype)
        self._on_device = is_device_array(self._no_vectors)
        self.is_empty = True
        self.clear()

    def clear(self) -> None:
        if not self.is_empty:
            self.triangle.lower[...] = 0
        self._pending = self._no_vectors  # The factors that `triangle.lower` still lacks.
        self.count, self.is_empty, self.gamma = 0, True, self.fixed_gamma or 1.0

    def update(self, s: Array, y: Array, grad: Array | None = None) -> UpdateStatus:
        """Offer a pair. It takes one pass, and waits for a device once; the first pair, twice."""
        gamma, products = self._ready_for(s, y, y[None])
        return self._offer(gamma, products[0], s, y, grad)

    def update_and_apply(self, s: Array, y: Array, v: Array, out: Array) -> UpdateStatus:
        """`update` and then `apply`, to within rounding, in one pass. `out` may be s or y."""
        gamma, products = self._ready_for(s, y, namespace(v).array((y, v)))
        old_diagonal, Hy, Hv = self.triangle.diagonal, products[0], products[1]
        if status := self._offer(gamma, Hy, s, y, None):
            self._kernels(PACKED).updated_product(old_diagonal, self._pending, v, Hv, out)
        else:
            self.apply(v, out)
        return status

    @ieee_silently
    def apply(self, v: Array, out: Array) -> None:
        """Write H v to `out`."""
        out[...] = v * self.gamma if self.is_empty else self._pass(v[None])[0]

    @ieee_silently
    def apply_to_matrix(self, V: Array, out: Array, matmul: Callable[..., Array]) -> None:
        """Write H V to `out`. Both are (n, p), so for V H pass both transposed."""
        if self.is_empty:
            out[...] = V * self.gamma
        elif 0 < V.shape[1] <= _MOST_IN_ONE_PASS:
            out[...] = self._pass(V.T.copy(order="C")).T
        else:
            self._settle()
            room = namespace(V).empty((_BAND_HEIGHT, self.n), self.dtype)
            for first in range(0, self.n, _BAND_HEIGHT):
                band = room[: self.n - first]
                self._kernels(PACKED).unpack_rows(self.triangle, first, band)
                out[first : first + _BAND_HEIGHT] = matmul(band, V)

    @ieee_silently
    def todense(self) -> Array:
        """H as a new matrix."""
        xp = namespace(self._no_vectors)
        if self.is_empty:
            return xp.diag(xp.full(self.n, self.gamma, self.dtype))
        self._settle()
        matrix = xp.empty((self.n, self.n), self.dtype)
        self._kernels(PACKED).unpack_rows(self.triangle, 0, matrix)
        return matrix

    @ieee_silently
    def start_from(self, name: str, matrix: Array) -> None:
        """Replace H by a matrix on the host, once it is proved symmetric and positive definite."""
        if matrix.shape != (self.n, self.n):
            raise ValueError(f"{name} has shape {matrix.shape}; it must have shape {(self.n,) * 2}")
        matrix = matrix.astype(self.dtype)
        self._refuse_unfit(name, matrix, PRECISION[self.dtype].asymmetry)
        try:
            np.linalg.cholesky(matrix.astype("float64", copy=False))
        except np.linalg.LinAlgError:
            raise ValueError(f"{name} must be positive definite") from None
        self._pack(matrix)

    def state(self) -> Array:
        return self.todense()

    def load(self, saved: SavedFields, key: str) -> None:
        """Take over the `state()` that was saved under this key. This must be a new object."""
        matrix = saved.array(key, shape=(self.n, self.n), dtype=self.dtype)
        self._refuse_unfit(f"{saved.name}[{key!r}]", matrix, 0.0)
        self._pack(matrix)

    @staticmethod
    @ieee_silently
    def _refuse_unfit(name: str, matrix: Array, asymmetry: float) -> None:
        if not np.isfinite(matrix).all():
            raise ValueError(f"{name} has entries that are not finite")
        if not (matrix.diagonal() > 0).all():
            raise ValueError(f"{name} must be positive definite")
        roots = np.sqrt(matrix.diagonal())
        for row, column, root in zip(matrix, matrix.T, roots, strict=True):
            if (abs(row - column) > asymmetry * root * roots).any():
                raise ValueError(f"{name} must be symmetric")

    def _pack(self, matrix: Array) -> None:
        xp, lower = namespace(self._no_vectors), matrix[np.tri(self.n, k=-1, dtype=bool)]
        self.triangle = Triangle(xp.asarray(lower), xp.asarray(matrix.diagonal().copy()))
        self._pending, self.is_empty = self._no_vectors, False

    def _ready_for(self, s: Array, y: Array, V: Array) -> tuple[float, Array]:
        """The γ of the H that this pair would update, and that H times each row of V."""
        if not self.is_empty:
            return self.gamma, self._pass(V)
        with np.errstate(all="ignore"):
            gamma = self.fixed_gamma or self._gamma_of(s, y)
            self.triangle.diagonal[...] = gamma
            return gamma, V.astype("float64") * self.triangle.diagonal

    def _gamma_of(self, s: Array, y: Array) -> float:
        """s·y / y·y if H can hold that, and otherwise 1. No square is formed, as it may not fit."""
        size = euclidean_norm(y)
        gamma = float(to_host((s * (y.astype("float64") / size)).sum() / size))
        return gamma if PRECISION[self.dtype].tiny <= gamma <= LARGEST[self.dtype] else 1.0

    def _offer(
        self, gamma: float, Hy: Array, s: Array, y: Array, grad: Array | None
    ) -> UpdateStatus:
        lower, diagonal = self.triangle
        pair, factors = self._kernels(DENSE).factors_from_product(
            diagonal, Hy, s, y, s[:0] if grad is None else grad
        )
        if status := status_of(pair, self.dtype):
            vars(self).update(  # One call, which Ctrl-C cannot split.
                triangle=Triangle(lower, factors[2]),
                _pending=factors,
                count=self.count + 1,
                is_empty=False,
                gamma=gamma,
            )
        return status

    def _pass(self, V: Array) -> Array:
        """H times each row of V, in float64."""
        backend = backend_for(on_device=self._on_device)
        may_add_twice = backend != "cpu" and len(self._pending)
        with uninterrupted() if may_add_twice else _NO_HOLD:
            products = PACKED.on(backend).packed_pass(self.triangle, self._pending, V)
            self._pending = self._no_vectors
        return products

    def _settle(self) -> None:
        if len(self._pending):
            self._pass(self._pending[:1])  # Any vector will do.

    def _kernels(self, family: Family[Kernels]) -> Kernels:
        return family.on(backend_for(on_device=self._on_device))
