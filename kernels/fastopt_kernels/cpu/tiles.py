"""Arrays of one shape and any strides, cut into tiles that fit in a core's cache.

A kernel copies the tiles that are not contiguous into scratch space, runs its dense loop there, and
copies back what it wrote. Memory is thus still read once, and in runs, even across a transposition.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.pointers import cast_like, width_of
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.formulas.storage import load_each, store_each

LENGTHS, TILE_LENGTHS, STRIDES = range(3)
"""A tiling's rows; it has a column for each axis. Array i's strides are in row `STRIDES + i`."""

_TILE = 4096  # Elements
_TRANSPOSED_TILE = (32, 512)
_SHORTEST_RUN = 32


class Tile(NamedTuple):
    """A rectangle of one array's elements. Strides are in bytes."""

    address: int
    row_stride: int
    column_stride: int
    rows: int
    columns: int


def tiling_of(arrays: Sequence[Array], *, indexed: bool = False) -> Array:
    """How to walk these together, in the first one's order. A tile spans the last two axes.

    If `indexed`, one more array follows them, whose "addresses" are the elements' C-order indices.
    """
    return _tiling(arrays[0].shape, indexed, *[array.strides for array in arrays])


@functools.lru_cache(maxsize=256)
def _tiling(shape: tuple[int, ...], indexed: bool, *strides: tuple[int, ...]) -> Array:
    in_memory = len(strides)
    if indexed:
        strides += (tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))),)
    axes: list[tuple[int, list[int]]] = []
    for length, *steps in sorted(zip(shape, *strides, strict=True), key=lambda a: -abs(a[1])):
        if axes and axes[-1][1] == [length * step for step in steps]:
            axes[-1] = (axes[-1][0] * length, steps)
        elif length != 1:
            axes.append((length, steps))
    if len(axes) > 1 and axes[-1][0] < min(_SHORTEST_RUN, axes[-2][0]):
        axes[-2:] = axes[-1], axes[-2]

    most_columns, most_elements = _TILE, _TILE
    for array in range(in_memory if len(axes) > 1 else 0):
        fastest = min(axes[::-1], key=lambda axis: abs(axis[1][array]) or math.inf)
        if fastest is not axes[-1]:
            axes.remove(fastest)
            axes.insert(-1, fastest)
            most_columns, most_elements = _TRANSPOSED_TILE[1], math.prod(_TRANSPOSED_TILE)
    axes[:0] = [(1, [0] * len(strides))] * (2 - len(axes))

    columns = max(1, min(axes[-1][0], most_columns))
    rows = max(1, min(axes[-2][0], most_elements // columns))
    sides = [*[1] * (len(axes) - 2), rows, columns]
    table = [(length, side, *steps) for (length, steps), side in zip(axes, sides, strict=True)]
    return np.array(table, np.int64).T.copy()


@kernel
def count_tiles(tiling: Array) -> int:
    count = 1
    for axis in range(tiling.shape[1]):
        count *= -(-tiling[LENGTHS, axis] // tiling[TILE_LENGTHS, axis])
    return count


@kernel
def locate(tiling: Array, tile: int, array: int, address: int) -> Tile:
    """A tile of one of the arrays, which starts at `address`."""
    rows = columns = 0
    last = tiling.shape[1] - 1
    for axis in range(last, -1, -1):
        length, side = tiling[LENGTHS, axis], tiling[TILE_LENGTHS, axis]
        tile, position = divmod(tile, -(-length // side))
        address += position * side * tiling[STRIDES + array, axis]
        if axis == last:
            columns = min(side, length - position * side)
        elif axis == last - 1:
            rows = min(side, length - position * side)
    strides = tiling[STRIDES + array]
    return Tile(address, strides[last - 1], strides[last], rows, columns)


@kernel
def transposed(tile: Tile) -> Tile:
    return Tile(tile.address, tile.column_stride, tile.row_stride, tile.columns, tile.rows)


@kernel
def copy_tile(source: Tile, like_source: float, target: Tile, like_target: float) -> None:
    """The elements of each have the type of its `like` argument."""
    if abs(source.row_stride) < abs(source.column_stride) and source.rows >= 8:
        source, target = transposed(source), transposed(target)
    widths = width_of(like_source), width_of(like_target)
    for row in range(source.rows):
        read = source.address + row * source.row_stride
        write = target.address + row * target.row_stride
        if (source.column_stride, target.column_stride) == widths:  # This loop vectorises.
            for i in range(source.columns):
                value = cast_like(load_each((read,), i, like_source)[0], like_target)
                store_each((write,), i, (value,), like_target)
        else:
            for i in range(source.columns):
                value = load_each((read + i * source.column_stride,), 0, like_source)[0]
                place = (write + i * target.column_stride,)
                store_each(place, 0, (cast_like(value, like_target),), like_target)
