"""Matrix products with rows that may be stored narrower than the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

from fastopt_kernels.arrays import Array, is_device_array, namespace

# So many entries are widened at a time: few enough for a cache, or enough to be worth a launch.
_BLOCK_ON_HOST, _BLOCK_ON_DEVICE = 1 << 16, 1 << 23
_LEAST_COLUMNS = 256


class Rows(NamedTuple):
    """A matrix A of shape (k, n). A product has its other operand's dtype, and never copies all A.

    Attributes:
        stored: A's rows, before `scales`.
        scales: (k,), or None. It is used only where the rows are widened.
    """

    stored: Array
    scales: Array | None = None

    def times(self, V: Array, matmul: Callable[..., Array]) -> Array:
        """A V, for V of shape (n, p)."""
        if V.dtype == self.stored.dtype:
            return matmul(self.stored, V)
        product = namespace(V).zeros((len(self.stored), V.shape[1]), V.dtype)
        for columns, block in self._widened():
            product += matmul(block, V[columns])
        return product

    def combined(self, weights: Array, out: Array, matmul: Callable[..., Array]) -> Array:
        """Write Aᵀ `weights` to `out`, of shape (n, p), and return it."""
        if weights.dtype == self.stored.dtype:
            matmul(self.stored.T, weights, out=out)
        else:
            for columns, block in self._widened():
                matmul(block.T, weights, out=out[columns])
        return out

    def column_squares(self) -> Array:
        """The sum of squares down each column, in float64."""
        xp = namespace(self.stored)
        if self.stored.dtype == "float64":
            return xp.einsum("ij,ij->j", self.stored, self.stored)
        return xp.concatenate([xp.einsum("ij,ij->j", block, block) for _, block in self._widened()])

    def _widened(self) -> Iterator[tuple[slice, Array]]:
        count, n = self.stored.shape
        entries = _BLOCK_ON_DEVICE if is_device_array(self.stored) else _BLOCK_ON_HOST
        width = max(entries // max(count, 1), _LEAST_COLUMNS)
        for first in range(0, n, width):
            columns = slice(first, first + width)
            block = self.stored[:, columns].astype("float64")
            if self.scales is not None:
                block *= self.scales[:, None]
            yield columns, block
