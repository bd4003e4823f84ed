"""How one launch reaches many tensors.

Each tensor is cut into tiles of `TILE` elements, and a block takes one tile at a time, so its
accesses are aligned and coalesced whatever the tensors' sizes. A table has a row for each tensor:
the number of tiles up to its end, its size, and then the address of its array in each role.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.runtime import BLOCK, device_function
from fastopt_kernels.table import Column

TILE = 16 * BLOCK
TILES, SIZE, ADDRESSES = range(3)


def tile_table(*roles: Sequence[Array], order: Any = slice(None)) -> Array:
    """The table, on the host. Each role holds every tensor's dense array. `order` indexes them."""
    columns = [Column.of(arrays) for arrays in roles]
    sizes = columns[0].sizes
    table = np.array([sizes, sizes, *(column.addresses for column in columns)]).T[order]
    np.add.accumulate((table[:, SIZE] + (TILE - 1)) // TILE, out=table[:, TILES])
    return table


def as_argument(table: Array) -> Any:
    """A table as kernels take it. A single row travels with the launch, which saves an upload."""
    return (tuple(table[0].tolist()),) if len(table) == 1 else on_device(table)


def on_device(table: Array) -> Array:
    """A copy to read on the current stream. An optimizer's steps usually all ask for the same."""
    cupy = device_module()
    device, stream = cupy.cuda.runtime.getDevice(), cupy.cuda.get_current_stream().ptr
    # Every thread's own default stream goes by the same pointer.
    return _uploaded(cupy, table.tobytes(), len(table), (device, stream, threading.get_ident()))


@functools.lru_cache(maxsize=64)
def _uploaded(cupy: Any, contents: bytes, rows: int, stream: object) -> Array:
    """A copy is found by its contents and never written, so it cannot go stale.

    It serves one stream alone, on which its upload, its readers, and the next use of its memory
    once it is dropped all keep their order.
    """
    return cupy.asarray(np.frombuffer(contents, np.int64).reshape(rows, -1))


@device_function
def tile_count(table: Array) -> int:
    count: int = table[len(table) - 1][TILES]
    return count


@device_function
def find_tile(table: Array, tile: int) -> tuple[int, int, int]:
    """The tensor that holds a tile, and the range of its elements that the tile covers."""
    low, high = 0, len(table) - 1
    while low < high:
        middle = (low + high) >> 1
        if table[middle][TILES] <= tile:
            low = middle + 1
        else:
            high = middle
    start = (tile - table[low - 1][TILES] if low else tile) * TILE
    return low, start, min(start + TILE, table[low][SIZE])
