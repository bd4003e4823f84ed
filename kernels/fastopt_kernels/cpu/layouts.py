"""A copy between layouts. NumPy's has one thread, and misses the cache when it transposes."""

from __future__ import annotations

import numpy as np

from fastopt_kernels.arrays import Array, address
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.cpu.tiles import copy_tile, count_tiles, locate, tiling_of

_THREADED_FROM = 1 << 17


def copy(source: Array, target: Array) -> None:
    likes = source.dtype.type(0), target.dtype.type(0)
    threads = thread_count(target.size, _THREADED_FROM)
    _copy(tiling_of((target, source)), address(source), address(target), *likes, threads)


@kernel
def _copy(
    tiling: Array, source: int, target: int, like_source: float, like_target: float, threads: int
) -> None:
    arguments = (tiling, (target, source), like_source, like_target)
    parallel_for(threads, count_tiles(tiling), _copy_tiles, arguments)


@kernel
def _copy_tiles(
    tiling: Array,
    addresses: tuple[int, int],
    like_source: float,
    like_target: float,
    first: int,
    end: int,
) -> None:
    for tile in range(first, end):
        target = locate(tiling, tile, np.int64(0), addresses[0])
        source = locate(tiling, tile, np.int64(1), addresses[1])
        copy_tile(source, like_source, target, like_target)
