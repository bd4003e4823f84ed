"""One vectorised, threaded loop that applies any first-order formula to any number of tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numba import types

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.lanes import LANES, lanes_of
from fastopt_kernels.cpu.pointers import data_addresses, piece, tensor_at, width_of
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.storage import (
    Numbering,
    load_step,
    rounds,
    stage,
    store_step,
    strided_numbering,
    unstage,
)
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.cpu.tiles import TILE_LENGTHS, Tile, copy_tile, count_tiles, locate, tiling_of
from fastopt_kernels.dtypes import DType, arithmetic_dtype, tag_of
from fastopt_kernels.formulas.compiled import apply
from fastopt_kernels.formulas.storage import as_tuple, narrowed
from fastopt_kernels.interface.first_order import Coefficients, split_scale
from fastopt_kernels.table import address_table, dtype_of

_THREADED_FROM = 1 << 18
_ALIGNED_FROM = 1 << 11
_CACHE_LINE = 64

# The gradient's, and then the written arrays'.
Addresses = tuple[int, ...]
Tags = tuple[Any, ...]


def step(
    coefficients: Coefficients, grad: Array, written: Sequence[Array], key: int | None = None
) -> None:
    size = grad.size
    threads = 1 if size < _THREADED_FROM else thread_count(size, _THREADED_FROM)
    dtypes = grad.dtype if key is None else tuple([array.dtype for array in (grad, *written)])
    step_one, tags = _one_tensor_entry(type(coefficients), dtypes, len(written))
    step_one((coefficients, 1.0, tags, (id(grad), *map(id, written)), key or 0, size), threads)


def step_many(
    coefficients: Sequence[Coefficients],
    choices: Sequence[int],
    grads: Sequence[Array],
    written: Sequence[Sequence[Array]],
    grad_scale: float,
    keys: Array | None = None,
) -> None:
    table, rule, roles = address_table(grads, *written), coefficients[0], (0,) * len(written)
    step_table, tags = _table_entry(type(rule), dtype_of(grads), *map(dtype_of, written))
    numbers = np.array(list(map(tuple, coefficients)))  # NumPy is slow to read named tuples.
    chosen, scales = np.array(choices, np.int64), split_scale(grad_scale)
    # Where nothing is rounded, any keys will do.
    arguments = rule, roles, tags, numbers, chosen, chosen if keys is None else keys, scales, table
    step_table(arguments, thread_count(int(table[0, -1]), _THREADED_FROM))


def step_strided(
    coefficients: Coefficients,
    grad: Array,
    written: Sequence[Array],
    grad_scale: float = 1.0,
    key: int = 0,
) -> None:
    step_tiles, storage = _tiles_entry(type(coefficients), grad.dtype, *[a.dtype for a in written])
    ids = (id(grad), *map(id, written))
    tiling = tiling_of((*written, grad), indexed=2 in storage.widths)
    arguments = (coefficients, split_scale(grad_scale), storage, key, ids, tiling)
    step_tiles(arguments, thread_count(grad.size, _THREADED_FROM))


class _TileStorage(NamedTuple):
    """How the arrays of a strided tensor are stored."""

    tags: Tags  # As `_sweep` reads them: a gradient of the other wide float type is converted.
    grad_tag: Any  # Before that.
    widths: tuple[int, ...]  # Of the written arrays' elements.
    narrowest_tag: Any  # Of the written arrays. Those of another width have the arithmetic's dtype.


# Numba takes longer to find a kernel's specialisation than to step 1000 elements, so these keep it.
# They give tags as Python's numbers, which are the quickest to pass.


@functools.cache
def _one_tensor_entry(formula: Any, dtypes: Any, roles: int) -> tuple[Any, Tags]:
    """`dtypes` is each array's, the gradient's first, or else one for all."""
    each = dtypes if type(dtypes) is tuple else (dtypes,) * (1 + roles)
    tags, one = tuple(map(tag_of, each)), tag_of(arithmetic_dtype(each[1]))
    entry = _specialised(_step_one, formula, one, tags, (0,) * len(tags), 0, 0)
    return entry, tuple(tag.item() for tag in tags)


@functools.cache
def _table_entry(formula: Any, grad: DType, *written: DType) -> tuple[Any, Tags]:
    tags, scales = tuple(map(tag_of, (grad, *written))), (tag_of(arithmetic_dtype(written[0])),) * 2
    numbers, row, table = np.empty((1, 1)), np.empty(1, np.int64), np.empty((1, 1), np.int64)
    examples = (0,) * len(written), tags, numbers, row, row, scales, table
    return _specialised(_step_table, formula, *examples), tuple(tag.item() for tag in tags)


@functools.cache
def _tiles_entry(formula: Any, grad: DType, *written: DType) -> tuple[Any, _TileStorage]:
    arithmetic, widths = arithmetic_dtype(written[0]), tuple(dtype.itemsize for dtype in written)
    tags = tuple(map(tag_of, (grad if grad.itemsize == 2 else arithmetic, *written)))
    narrowest = tags[1 + widths.index(min(widths))]
    storage = _TileStorage(tags, tag_of(grad), widths, narrowest)
    examples = (tag_of(arithmetic),) * 2, storage, 0, (0,) * len(tags), np.empty((1, 1), np.int64)
    return _specialised(_step_tiles, formula, *examples), storage


def _specialised(launcher: Any, formula: Any, *examples: Any) -> Any:
    """A launcher, compiled for a formula's coefficients and then arguments like these."""
    c = types.NamedUniTuple(types.float64, len(formula._fields), formula)
    return launcher.compile((types.Tuple((c, *map(numba.typeof, examples))), types.int64))


@kernel
def _sweep(
    coefficients: Coefficients,
    scales: tuple[float, float],
    tags: Tags,
    addresses: Addresses,
    numbering: Numbering,
    start: int,
    stop: int,
) -> None:
    """Step a range of one tensor. The scales have the arithmetic's dtype, and so tell it."""
    scale, further_scale = scales
    c = narrowed(coefficients, scale)
    # Large NumPy arrays all start 16 bytes into a cache line, which vector loads would straddle.
    width = width_of(tags[1])
    to_next_line = -(addresses[1] + start * width) % _CACHE_LINE // width
    aligned = start + to_next_line if stop - start >= _ALIGNED_FROM else start
    if rounds(tags) and aligned < stop:
        aligned += aligned % 2
    tail = stop - (stop - aligned) % LANES
    vector, is_scaled = lanes_of(scale), scale != 1 or further_scale != 1
    # The elements before and after the whole vectors are stepped in a copy, as one more vector.
    # Compiling the formula for scalars too would delay the first call by a second.
    for first, end in ((start, aligned), (aligned, tail), (tail, stop)):
        if first == end:
            continue
        origin, is_partial = first - first % 2 if rounds(tags) else first, end - first < LANES
        arrays = stage(addresses, tags, origin, first, end) if is_partial else addresses
        for i in range(origin, end, LANES):
            at = 0 if is_partial else i
            g, before = load_step(arrays, tags, at, vector)
            if is_scaled:
                g = g * scale * further_scale
            store_step(c, apply(c, g, before), arrays, tags, at, i, numbering)
        if is_partial:
            unstage(arrays, addresses, tags, origin, first, end)


@kernel
def _step_one(arguments: Any, threads: int) -> None:
    c, one, tags, ids, key, size = arguments
    parallel_for(threads, size, _sweep, (c, (one, one), tags, data_addresses(ids), key))


@kernel
def _step_table(arguments: Any, threads: int) -> None:
    table = arguments[-1]
    parallel_for(threads, table[0, -1], _sweep_table, arguments)


@kernel
def _sweep_table(
    rule: Coefficients,
    roles: tuple[int, ...],
    tags: Tags,
    coefficients: Array,
    choices: Array,
    keys: Array,
    scales: tuple[float, float],
    table: Array,
    start: int,
    stop: int,
) -> None:
    """Step a range of the long array. The types of `rule` and `roles` pick the formula."""
    for tensor in range(tensor_at(table, start), tensor_at(table, stop - 1) + 1):
        first, end = piece(table, tensor, start, stop)
        c = as_tuple(coefficients[choices[tensor]], rule)
        addresses = (table[1, tensor], *as_tuple(table[2:, tensor], roles))
        _sweep(c, scales, tags, addresses, keys[tensor], first, end)


@kernel
def _step_tiles(arguments: Any, threads: int) -> None:
    c, scales, storage, key, ids, tiling = arguments
    walk = c, scales, storage, key, data_addresses(ids), tiling
    parallel_for(threads, count_tiles(tiling), _sweep_tiles, walk)


@kernel
def _sweep_tiles(
    c: Coefficients,
    scales: tuple[float, float],
    storage: _TileStorage,
    key: int,
    addresses: Addresses,
    tiling: Array,
    first: int,
    end: int,
) -> None:
    """Step a range of tiles, row by row. Strided and converted tiles go through scratch space."""
    grad, written = addresses[0], addresses[1:]
    like, roles, tags = scales[0], len(written), storage.tags
    converts = width_of(storage.grad_tag) != width_of(tags[0])
    # The extra line keeps the elements of a column from competing for one set of the cache.
    pitch = tiling[TILE_LENGTHS, -1] * width_of(like) + _CACHE_LINE
    scratch = np.empty((roles + 1, tiling[TILE_LENGTHS, -2] * pitch), np.uint8)
    row_starts, row_strides = np.empty(roles + 1, np.int64), np.empty(roles + 1, np.int64)
    for index in range(first, end):
        for role in range(roles + 1):
            width = storage.widths[role] if role < roles else width_of(tags[0])
            tile = locate(tiling, index, role, written[role] if role < roles else grad)
            dense = _in_scratch(scratch[role], pitch, width, tile)
            if role < roles and tile.column_stride != width:
                _copy_written(tile, dense, width, storage.narrowest_tag, like)
            elif role == roles and (tile.column_stride != width or converts):
                copy_tile(tile, storage.grad_tag, dense, tags[0])
            else:
                dense = tile
            row_starts[role], row_strides[role] = dense.address, dense.row_stride
        indices = locate(tiling, index, roles + 1, np.int64(0)) if rounds(tags) else tile
        for row in range(tile.rows):
            first_index = indices.address + row * indices.row_stride
            numbering = strided_numbering(tags, (key, first_index, indices.column_stride))
            starts = (row_starts[roles], *as_tuple(row_starts, written))
            _sweep(c, scales, tags, starts, numbering, np.int64(0), tile.columns)
            for role in range(roles + 1):
                row_starts[role] += row_strides[role]
        for role in range(roles):
            tile, width = locate(tiling, index, role, written[role]), storage.widths[role]
            if tile.column_stride != width:
                dense = _in_scratch(scratch[role], pitch, width, tile)
                _copy_written(dense, tile, width, storage.narrowest_tag, like)


@kernel
def _copy_written(source: Tile, target: Tile, width: int, narrowest: Any, like: float) -> None:
    if width == width_of(like):
        copy_tile(source, like, target, like)
    else:
        copy_tile(source, narrowest, target, narrowest)


@kernel
def _in_scratch(scratch: Array, pitch: int, width: int, tile: Tile) -> Tile:
    start: Any = np.int64(scratch.ctypes.data)
    return Tile(start, pitch, width, tile.rows, tile.columns)
