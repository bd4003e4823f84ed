"""What the layers share during one step: kernels, matrix products and scratch memory."""

import sys
from typing import Any

from fastopt._intake import Call
from fastopt_kernels.arrays import Array, ieee_silently, is_aligned
from fastopt_kernels.interface.kbfgs import KBFGS_KERNELS, KBFGSKernels

_BAND = 192  # Narrower bands skip more of the triangle, but run further below BLAS's peak.


class Workspace:
    """Matrix products run on the BLAS that runs the caller's network.

    NumPy's and PyTorch's each keep threads that spin for a while after a product. If the two took
    turns, one would spin on the cores that the other needs.

    Args:
        call: One on the weights.
        buffers: Two flat arrays in the state's dtype, which the layers use in turn.
    """

    def __init__(self, call: Call, buffers: list[Array]) -> None:
        self.xp, self.backend, self.dtype = call.xp, call.backend, buffers[0].dtype
        self._buffers = buffers
        self._uses_torch = call.device is None and call.is_led_by_tensor

    def kernels(self, array: Array) -> KBFGSKernels:
        """The kernels for a caller's array. Those of `cuda` need it in C order and aligned."""
        suits = self.backend == "cpu" or (array.flags.c_contiguous and is_aligned(array))
        return KBFGS_KERNELS.on(self.backend if suits else "generic")

    def scratch(self, which: int, rows: int, columns: int) -> Array:
        """A matrix in C order, which lasts until that buffer is next asked for."""
        return self._buffers[which][: rows * columns].reshape(rows, columns)

    @ieee_silently
    def matmul(self, left: Array, right: Array, out: Array | None = None) -> Array:
        if not self._uses_torch:
            return self.xp.matmul(left, right, out=out)
        if out is None:  # With `out`, PyTorch's autocast leaves the precision alone.
            out = self.xp.empty(left.shape[:-1] + right.shape[1:], left.dtype)
        sys.modules["torch"].matmul(_tensor(left), _tensor(right), out=_tensor(out))
        return out

    def gram(self, rows: Array) -> Array:
        """rowsᵀ rows, in scratch memory. NumPy sees the symmetry, and computes one triangle."""
        out = self.scratch(0, rows.shape[1], rows.shape[1])
        if not self._uses_torch:
            return self.matmul(rows.T, rows, out)
        # PyTorch has no symmetric product, so compute a triangle in bands and mirror it.
        h, gram = _tensor(rows), _tensor(out)
        for start in range(0, len(out), _BAND):
            stop = start + _BAND
            sys.modules["torch"].mm(h[:, :stop].T, h[:, start:stop], out=gram[:stop, start:stop])
            gram[start:stop, :start] = gram[:start, start:stop].T
        return out


def _tensor(array: Array) -> Any:
    # PyTorch has no read-only tensors, and warns when asked to share such memory.
    return sys.modules["torch"].from_numpy(array if array.flags.writeable else array.copy())
