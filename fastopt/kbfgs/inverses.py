"""The two forms that a Kronecker factor of the inverse Hessian can take: dense, or a few pairs."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fastopt._intake import Call
from fastopt._state.fields import SavedFields
from fastopt.kbfgs.products import Products
from fastopt.quasi_newton.bfgs import bfgs_update
from fastopt.quasi_newton.history import History
from fastopt.quasi_newton.lbfgs import LBFGS
from fastopt_kernels.arrays import Array, namespace, to_host


class DenseInverse:
    """An (n, n) matrix H, which starts as I."""

    def __init__(self, xp: Any, n: int, dtype: DTypeLike) -> None:
        self.H = xp.eye(n, dtype=dtype)

    def invert(self, A: Array, shift: float) -> None:
        """Become (A + shift · I)⁻¹, exactly symmetric. This runs once, on the host in float64."""
        shifted = to_host(A).astype("float64")
        shifted[np.diag_indices_from(shifted)] += shift
        try:
            np.linalg.cholesky(shifted)
            inverse = np.linalg.inv(shifted)
        except np.linalg.LinAlgError:
            # With large inputs, A's rounding errors can outweigh the shift and make it indefinite.
            values, vectors = np.linalg.eigh(shifted)
            inverse = vectors / np.maximum(abs(values), shift) @ vectors.T
        self.H[...] = namespace(self.H).asarray((inverse + inverse.T) / 2)

    def multiply_left(self, V: Array, out: Array, products: Products) -> None:
        """out = H V."""
        products.matmul(self.H, V, out)

    def multiply_right(self, V: Array, out: Array, products: Products) -> None:
        """out = V H."""
        products.matmul(V, self.H, out)

    def update(self, s: Array, y: Array, grad: Array | None) -> bool:
        return bool(bfgs_update(self.H, s, y, grad=grad))

    def saved(self) -> object:
        return self.H.copy()

    def load(self, saved: SavedFields, key: str) -> None:
        self.H = read_like(saved, key, self.H)


class LimitedInverse:
    """An L-BFGS memory H with γ = 1, which also starts as I."""

    def __init__(self, xp: Any, n: int, memory: int, dtype: DTypeLike) -> None:
        self._history = History(xp, n, memory, dtype, fixed_gamma=1.0)
        self.H = LBFGS._wrapping(Call(rows=self._history.ring.rows), self._history)

    def multiply_left(self, V: Array, out: Array, products: Products) -> None:
        self._history.apply_to_matrix(V, out, matmul=products.matmul)

    def multiply_right(self, V: Array, out: Array, products: Products) -> None:
        self.multiply_left(V.T, out.T, products)

    def update(self, s: Array, y: Array, grad: Array | None) -> bool:
        return bool(self._history.update(s, y, grad))

    def saved(self) -> object:
        return self._history.state()

    def load(self, saved: SavedFields, key: str) -> None:
        self._history.load(saved.section(key))


Inverse: TypeAlias = DenseInverse | LimitedInverse


def new_inverse(xp: Any, n: int, memory: int | None, dtype: DTypeLike) -> Inverse:
    return DenseInverse(xp, n, dtype) if memory is None else LimitedInverse(xp, n, memory, dtype)


def read_like(saved: SavedFields, key: str, like: Array) -> Array:
    """A copy of a saved array, which must be finite, with the shape, dtype and device of `like`."""
    array = saved.array(key, shape=like.shape, dtype=like.dtype)
    if not np.isfinite(array).all():
        raise ValueError(f"{saved.name}[{key!r}] has entries that are not finite")
    return namespace(like).asarray(array)
