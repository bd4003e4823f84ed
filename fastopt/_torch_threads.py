"""Lends PyTorch's threads to the CPU kernels.

After each of its operations, PyTorch's OpenMP threads spin on the other cores for milliseconds. In
a training loop our own helper threads would then find no core, and a kernel would run on one.
"""

import ctypes
import functools
import os
import sys

from fastopt_kernels.cores import OpenMPTeam, borrowed_team

_IMPORTED_BY = os.getpid()


class on_torch_threads:
    """A block whose kernels run on PyTorch's threads, as many as `torch.set_num_threads` says."""

    def __enter__(self) -> None:
        size, start = sys.modules["torch"].get_num_threads(), openmp_start()
        team = OpenMPTeam(start, size, _IMPORTED_BY) if start and size > 1 else None
        self._token = borrowed_team.set(team)

    def __exit__(self, *_: object) -> None:
        borrowed_team.reset(self._token)


@functools.cache
def openmp_start() -> int:
    """The address of `GOMP_parallel` in the library that PyTorch links to, or 0 if it has none."""
    try:
        function = ctypes.CDLL(sys.modules["torch"]._C.__file__).GOMP_parallel
    except (AttributeError, OSError):
        return 0
    return ctypes.cast(function, ctypes.c_void_p).value or 0
