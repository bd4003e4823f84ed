"""A copy between layouts. NumPy's has one thread, and misses the cache when it transposes."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastopt_kernels.arrays import Array, address
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.cpu.tiles import copy_tile, count_tiles, locate, tiling_of

_THREADED_FROM = 1 << 17

Pair = tuple[Any, Any]  # The source's, then the target's.


def copy(source: Array, target: Array) -> None:
    tiling, threads = tiling_of((target, source)), thread_count(target.size, _THREADED_FROM)
    likes = source.dtype.type(0), target.dtype.type(0)
    _copy(tiling, (address(source), address(target)), likes, threads)


@kernel
def _copy(tiling: Array, addresses: Pair, likes: Pair, threads: int) -> None:
    parallel_for(threads, count_tiles(tiling), _copy_tiles, (tiling, addresses, likes))


@kernel
def _copy_tiles(tiling: Array, addresses: Pair, likes: Pair, first: int, end: int) -> None:
    for tile in range(first, end):
        source = locate(tiling, tile, np.int64(1), addresses[0])
        target = locate(tiling, tile, np.int64(0), addresses[1])
        copy_tile(source, likes[0], target, likes[1])
