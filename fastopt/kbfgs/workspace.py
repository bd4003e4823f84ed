"""What the layers share during one step: kernels, matrix products and scratch memory."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from fastopt._intake import Call
from fastopt._torch_threads import on_torch_threads
from fastopt_kernels.arrays import Array, address, ieee_silently
from fastopt_kernels.interface.kbfgs import KBFGS_KERNELS, KBFGSKernels

_BAND = 96  # Narrower bands skip more of the triangle, but run further below BLAS's peak.
_ROW_ALIGNMENT = 16  # In elements: a cache line of float32, and two of float64.


def scratch_size(rows: int, columns: int) -> int:
    """How large a buffer must be for `Workspace.scratch` to find such a matrix in it."""
    return rows * _padded(columns) + _ROW_ALIGNMENT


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

    def threads(self) -> AbstractContextManager[None]:
        """A block in which kernels, too, run on the threads of the caller's network."""
        return on_torch_threads() if self._uses_torch else nullcontext()

    def kernels(self, array: Array) -> KBFGSKernels:
        """The kernels for a caller's array. Those of `cuda` need it in C order."""
        suits = self.backend == "cpu" or array.flags.c_contiguous
        return KBFGS_KERNELS.on(self.backend if suits else "generic")

    def scratch(self, which: int, rows: int, columns: int) -> Array:
        """A matrix in C order of at least so many columns, until its buffer is next asked for."""
        return self._matrix_in(self._buffers[which], rows, columns)

    @ieee_silently
    def matmul(self, left: Array, right: Array, out: Array | None = None) -> Array:
        if not self._uses_torch:
            return self.xp.matmul(left, right, out=out)
        if out is None:  # With `out`, PyTorch's autocast leaves the precision alone.
            rows, columns = len(left), right.shape[1]
            buffer = np.empty(scratch_size(rows, columns), left.dtype)
            out = self._matrix_in(buffer, rows, columns)[:, :columns]
        sys.modules["torch"].mm(_tensor(left), _tensor(right), out=_tensor(out))
        return out

    def gram(self, rows: Array) -> Array:
        """rowsᵀ rows, as a `scratch` matrix. NumPy sees the symmetry, and computes one triangle."""
        n = rows.shape[1]
        out = self.scratch(0, n, n)
        if not self._uses_torch:
            return self.matmul(rows.T, rows, out)
        # PyTorch has no symmetric product, so compute a triangle in bands and mirror it.
        h, gram, mm = _tensor(rows), _tensor(out[:, :n]), sys.modules["torch"].mm
        for start in range(0, n, _BAND):
            stop = start + _BAND
            mm(h[:, start:].T, h[:, start:stop], out=gram[start:, start:stop])
            gram[start:stop, stop:] = gram[stop:, start:stop].T
        return out

    def _matrix_in(self, buffer: Array, rows: int, columns: int) -> Array:
        """PyTorch's BLAS writes a product a quarter faster to rows that start on cache lines."""
        if self._uses_torch and columns > 1:
            buffer = buffer[-(address(buffer) // buffer.itemsize) % _ROW_ALIGNMENT :]
            columns = _padded(columns)
        return buffer[: rows * columns].reshape(rows, columns)


def _padded(columns: int) -> int:
    return columns + -columns % _ROW_ALIGNMENT


def _tensor(array: Array) -> Any:
    # PyTorch has no read-only tensors, and warns when asked to share such memory.
    return sys.modules["torch"].from_numpy(array if array.flags.writeable else array.copy())
