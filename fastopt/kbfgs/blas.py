"""K-BFGS's matrix products, on the BLAS that runs the caller's own network.

NumPy's and PyTorch's libraries each keep a pool of threads, which spin for a while after every
product. Taking turns between the two leaves one pool spinning on the cores that the other needs.
"""

from __future__ import annotations

import sys
from typing import Any

from fastopt_kernels.arrays import Array, ieee_silently, namespace

_BAND = 192  # Narrower bands skip more of the triangle, but run further below BLAS's peak.


class Blas:
    """Products by NumPy's BLAS, or by cuBLAS."""

    @ieee_silently
    def matmul(self, left: Array, right: Array, out: Array | None = None) -> Array:
        return namespace(left).matmul(left, right, out=out)

    def gram(self, rows: Array, out: Array) -> None:
        """Write rowsᵀ rows. NumPy sees that it is symmetric, and computes one triangle."""
        self.matmul(rows.T, rows, out)


class TorchBlas(Blas):
    """Products of host arrays by PyTorch's BLAS."""

    def matmul(self, left: Array, right: Array, out: Array | None = None) -> Array:
        if out is None:
            # With `out`, PyTorch's autocast leaves the precision alone.
            out = namespace(left).empty(left.shape[:-1] + right.shape[1:], left.dtype)
        sys.modules["torch"].matmul(_tensor(left), _tensor(right), out=_tensor(out))
        return out

    def gram(self, rows: Array, out: Array) -> None:
        """PyTorch has no symmetric product, so compute a triangle in bands and mirror it."""
        torch = sys.modules["torch"]
        h, gram = _tensor(rows), _tensor(out)
        for start in range(0, len(out), _BAND):
            stop = start + _BAND
            torch.mm(h[:, :stop].T, h[:, start:stop], out=gram[:stop, start:stop])
            gram[start:stop, :start] = gram[:start, start:stop].T


def _tensor(array: Array) -> Any:
    # PyTorch has no read-only tensors, and warns when asked to share such memory.
    return sys.modules["torch"].from_numpy(array if array.flags.writeable else array.copy())
