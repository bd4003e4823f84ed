"""Byte limits: the time that it takes merely to move an operation's bytes."""

import numpy as np
from numpy.typing import DTypeLike

from fastopt_bench.registry import Limit, Sweep, Trial


def byte_limit(*sweeps: Sweep, dtype: DTypeLike, device: str = "cpu") -> Limit:
    """The limit of an operation that makes these passes, one after another, over the same arrays.

    An Adam step is `Sweep(n, reads=1, updates=3)`. With clipping, `Sweep(n, reads=1)` comes first.
    """
    bytes_moved = sum(sweep.elements_moved for sweep in sweeps) * np.dtype(dtype).itemsize
    if bytes_moved <= 0:
        raise ValueError("the sweeps move no bytes; count their arrays, as in Sweep(n, reads=2)")

    def prepare() -> Trial:
        from fastopt_bench import limit_loops

        return Trial(limit_loops.fastest(sweeps, np.dtype(dtype)))

    def prepare_copy() -> Trial:
        from fastopt_kernels.arrays import device_module

        cupy = device_module()
        source = cupy.ones(bytes_moved // 2, dtype="uint8")
        destination = cupy.empty_like(source)
        return Trial(lambda: cupy.copyto(destination, source))

    return Limit(prepare if device == "cpu" else prepare_copy, bytes_moved)
