"""What the layers share during one step."""

from __future__ import annotations

from typing import Any, NamedTuple

from fastopt.kbfgs.blas import Blas
from fastopt_kernels.arrays import Array, is_aligned
from fastopt_kernels.interface import Backend
from fastopt_kernels.interface.kbfgs import KBFGS_KERNELS, KBFGSKernels


class Workspace(NamedTuple):
    """The means by which a step does its work.

    Attributes:
        xp: NumPy or CuPy.
        buffers: Two flat arrays in the state's dtype, which the layers use in turn.
    """

    xp: Any
    backend: Backend
    blas: Blas
    buffers: list[Array]

    @property
    def dtype(self) -> Any:
        return self.buffers[0].dtype

    def kernels(self, array: Array) -> KBFGSKernels:
        """The kernels that can take a caller's array."""
        suits = array.flags.c_contiguous and is_aligned(array)
        return KBFGS_KERNELS.on(self.backend if suits else "generic")

    def scratch(self, which: int, rows: int, columns: int) -> Array:
        """A matrix in C order, which lasts until that buffer is next asked for."""
        return self.buffers[which][: rows * columns].reshape(rows, columns)
