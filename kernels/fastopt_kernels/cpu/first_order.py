"""One vectorised, threaded loop that applies any first-order formula to any number of tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.lanes import LANES, lanes_of
from fastopt_kernels.cpu.pointers import data_addresses, piece, tensor_at
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.cpu.tiles import TILE_LENGTHS, Tile, copy_tile, count_tiles, locate, tiling_of
from fastopt_kernels.formulas.compiled import apply
from fastopt_kernels.formulas.storage import as_tuple, flushed, load_each, narrowed, store_each
from fastopt_kernels.interface.first_order import Coefficients, split_scale
from fastopt_kernels.table import address_table

_THREADED_FROM = 1 << 18
_ALIGNED_FROM = 1 << 11
_CACHE_LINE = 64

Addresses = tuple[int, ...]


def step(coefficients: Coefficients, grad: Array, written: Sequence[Array]) -> None:
    size = grad.size
    threads = 1 if size < _THREADED_FROM else thread_count(size, _THREADED_FROM)
    step_one = _entry_point("one", type(coefficients), grad.dtype, len(written))
    step_one((coefficients, 1.0, id(grad), tuple(map(id, written)), size), threads)


def step_many(
    coefficients: Sequence[Coefficients],
    choices: Sequence[int],
    grads: Sequence[Array],
    written: Sequence[Sequence[Array]],
    grad_scale: float,
) -> None:
    table, rule, roles = address_table(grads, *written), coefficients[0], (0,) * len(written)
    numbers = np.array(list(map(tuple, coefficients)))  # NumPy is slow to read named tuples.
    arguments = (rule, roles, numbers, np.array(choices, np.int64), split_scale(grad_scale), table)
    step_table = _entry_point("table", type(rule), written[0][0].dtype, len(written))
    step_table(arguments, thread_count(int(table[0, -1]), _THREADED_FROM))


def step_strided(
    coefficients: Coefficients, grad: Array, written: Sequence[Array], grad_scale: float = 1.0
) -> None:
    ids, tiling = tuple(map(id, written)), tiling_of((*written, grad))
    arguments = (coefficients, split_scale(grad_scale), 0.0, id(grad), ids, tiling)
    step_tiles = _entry_point("tiles", type(coefficients), written[0].dtype, len(ids), grad.dtype)
    step_tiles(arguments, thread_count(grad.size, _THREADED_FROM))


@functools.cache
def _entry_point(name: str, formula: Any, dtype: Any, roles: int, grad_dtype: Any = "f8") -> Any:
    """One specialisation of a kernel. Numba takes longer to find it than to step 1000 elements."""
    c = types.NamedUniTuple(types.float64, len(formula._fields), formula)
    scalar, like_grad, word = (
        numba.from_dtype(dtype),
        numba.from_dtype(np.dtype(grad_dtype)),
        types.int64,
    )
    words, scales = types.UniTuple(word, roles), types.UniTuple(scalar, 2)
    launcher, arguments = {
        "one": (_step_one, (c, scalar, word, words, word)),
        "table": (_step_table, (c, words, types.float64[:, ::1], word[::1], scales, word[:, ::1])),
        "tiles": (_step_tiles, (c, scales, like_grad, word, words, word[:, ::1])),
    }[name]
    return launcher.compile((types.Tuple(arguments), word))  # type: ignore[attr-defined]


@kernel
def _sweep(
    coefficients: Coefficients,
    scale: float,
    further_scale: float,
    grad: int,
    written: Addresses,
    start: int,
    stop: int,
) -> None:
    """Step a range of one tensor. The scales have the arrays' dtype, and so tell it."""
    c = narrowed(coefficients, scale)
    # Large NumPy arrays all start 16 bytes into a cache line, which vector loads would straddle.
    width = np.finfo(scale).bits // 8
    to_next_line = -(written[0] + start * width) % _CACHE_LINE // width
    aligned = start + to_next_line if stop - start >= _ALIGNED_FROM else start
    tail = stop - (stop - aligned) % LANES
    vector = lanes_of(scale)
    if scale == 1 and further_scale == 1:
        for i in range(aligned, tail, LANES):
            _step_at(c, load_each((grad,), i, vector)[0], written, i)
    else:
        for i in range(aligned, tail, LANES):
            _step_at(c, load_each((grad,), i, vector)[0] * scale * further_scale, written, i)
    # The elements before and after the vectors share one loop, which is compiled once.
    for leftover in range(start, stop - (tail - aligned)):
        i = leftover if leftover < aligned else leftover + tail - aligned
        _step_at(c, load_each((grad,), i, scale)[0] * scale * further_scale, written, i)


@register_jitable(forceinline=True)  # type: ignore[untyped-decorator]
def _step_at(c: Coefficients, g: Any, written: Addresses, i: int) -> None:
    store_each(written, i, flushed(c, apply(c, g, load_each(written, i, g))), g)


@kernel
def _step_one(arguments: Any, threads: int) -> None:
    c, one, grad, written, size = arguments
    addresses = data_addresses((grad,))[0], data_addresses(written)
    parallel_for(threads, size, _sweep, (c, one, one, *addresses))


@kernel
def _step_table(arguments: Any, threads: int) -> None:
    table = arguments[-1]
    parallel_for(threads, table[0, -1], _sweep_table, arguments)


@kernel
def _sweep_table(
    rule: Coefficients,
    roles: Addresses,
    coefficients: Array,
    choices: Array,
    scales: tuple[float, float],
    table: Array,
    start: int,
    stop: int,
) -> None:
    """Step a range of the long array. The types of `rule` and `roles` pick the formula."""
    for tensor in range(tensor_at(table, start), tensor_at(table, stop - 1) + 1):
        first, end = piece(table, tensor, start, stop)
        c = as_tuple(coefficients[choices[tensor]], rule)
        written = as_tuple(table[2:, tensor], roles)
        _sweep(c, scales[0], scales[1], table[1, tensor], written, first, end)


@kernel
def _step_tiles(arguments: Any, threads: int) -> None:
    c, scales, like_grad, grad, written, tiling = arguments
    addresses = data_addresses((grad,))[0], data_addresses(written)
    parallel_for(
        threads, count_tiles(tiling), _sweep_tiles, (c, scales, like_grad, *addresses, tiling)
    )


@kernel
def _sweep_tiles(
    c: Coefficients,
    scales: tuple[float, float],
    like_grad: float,
    grad: int,
    written: Addresses,
    tiling: Array,
    first: int,
    end: int,
) -> None:
    """Step a range of tiles, row by row. Strided and converted tiles go through scratch space."""
    like, roles = scales[0], len(written)
    width = np.finfo(like).bits // 8
    converts = np.finfo(like_grad).bits != np.finfo(like).bits
    # The extra line keeps the elements of a column from competing for one set of the cache.
    pitch = tiling[TILE_LENGTHS, -1] * width + _CACHE_LINE
    scratch = np.empty((roles + 1, tiling[TILE_LENGTHS, -2] * pitch), np.uint8)
    row_starts, row_strides = np.empty(roles + 1, np.int64), np.empty(roles + 1, np.int64)
    for index in range(first, end):
        for role in range(roles + 1):
            tile = locate(tiling, index, role, written[role] if role < roles else grad)
            dense = _in_scratch(scratch[role], pitch, width, tile)
            if role < roles and tile.column_stride != width:
                copy_tile(tile, like, dense, like)
            elif role == roles and (tile.column_stride != width or converts):
                copy_tile(tile, like_grad, dense, like)
            else:
                dense = tile
            row_starts[role], row_strides[role] = dense.address, dense.row_stride
        for _ in range(tile.rows):
            row = as_tuple(row_starts, written)
            _sweep(c, like, scales[1], row_starts[roles], row, np.int64(0), tile.columns)
            for role in range(roles + 1):
                row_starts[role] += row_strides[role]
        for role in range(roles):
            tile = locate(tiling, index, role, written[role])
            if tile.column_stride != width:
                copy_tile(_in_scratch(scratch[role], pitch, width, tile), like, tile, like)


@kernel
def _in_scratch(scratch: Array, pitch: int, width: int, tile: Tile) -> Tile:
    start: Any = np.int64(scratch.ctypes.data)
    return Tile(start, pitch, width, tile.rows, tile.columns)
