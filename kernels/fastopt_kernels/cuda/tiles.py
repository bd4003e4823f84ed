"""How one launch reaches many tensors.

Each tensor is cut into tiles of `TILE` elements, and a block takes one tile at a time, so its
accesses are aligned and coalesced whatever the tensors' sizes. A table has a row for each tensor:
the number of tiles up to its end, its size, and then the address of its array in each role.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.runtime import BLOCK, device_function
from fastopt_kernels.table import Column

TILE = 16 * BLOCK
TILES, SIZE, ADDRESSES = range(3)


class TileTable(NamedTuple):
    """A table that may be read on the current stream, and must not be written."""

    rows: Any  # On the device. A single row is a tuple, which travels with the launch.
    tiles: int


def tile_table(*roles: Sequence[Array]) -> TileTable:
    """Each role holds every tensor's dense array."""
    columns, cupy = list(map(Column.of, roles)), device_module()
    addresses = [column.addresses.tobytes() for column in columns]
    contents = b"".join([columns[0].sizes.tobytes(), *addresses])
    # Every thread's own default stream goes by the same pointer.
    device = cupy.cuda.runtime.getDevice()
    stream = device, cupy.cuda.get_current_stream(device).ptr, get_ident()
    return _uploaded(cupy, contents, len(columns[0]), stream)


@functools.lru_cache(maxsize=64)
def _uploaded(cupy: Any, contents: bytes, tensors: int, stream: object) -> TileTable:
    """An optimizer's steps usually ask for one table. Found by its contents, it cannot go stale.

    It serves one stream alone, on which its upload, its readers, and the next use of its memory
    once it is dropped all keep their order.
    """
    columns = np.frombuffer(contents, np.int64).reshape(-1, tensors)
    table = np.empty((tensors, 1 + len(columns)), np.int64)
    table[:, SIZE:] = columns.T
    np.add.accumulate((columns[0] + (TILE - 1)) // TILE, out=table[:, TILES])
    rows = (tuple(table[0].tolist()),) if tensors == 1 else cupy.asarray(table)
    return TileTable(rows, table.item(-1, TILES))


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
