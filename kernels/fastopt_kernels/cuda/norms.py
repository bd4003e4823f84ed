"""Reductions and scaling over many tensors, each in one pass over them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.batches import (
    load_batch,
    next_place,
    rotated,
    spread_place,
    store_batch,
    wide_place,
)
from fastopt_kernels.cuda.reduction import (
    MOST_PARTIALS,
    NO_SQUARES,
    add_square,
    keep_norm,
    keep_sum,
    norm_of,
    sum_of,
)
from fastopt_kernels.cuda.runtime import (
    Kernel,
    cuda,
    float64_kernel,
    kernel,
    launch,
    narrowed,
    streaming,
)
from fastopt_kernels.cuda.tiles import ADDRESSES, find_tile, tile_count, tile_table
from fastopt_kernels.dtypes import arithmetic_dtype, tag_of
from fastopt_kernels.interface.first_order import split_scale
from fastopt_kernels.table import dtype_of


def global_norm(arrays: Sequence[Array]) -> Array:
    return _reduce(_norm_tiles, 1, arrays).reshape(())


def scale(arrays: Sequence[Array], factor: float) -> None:
    table, dtype = tile_table(arrays), dtype_of(arrays)
    scales = narrowed(split_scale(factor), arithmetic_dtype(dtype))
    launch(_scale_tiles, table.tiles, table.rows, tag_of(dtype), scales)


def measure(grads: Sequence[Array], averages: Sequence[Array]) -> Array:
    return _reduce(_measure_tiles, 4, grads, averages)


def _reduce(function: Kernel, count: int, *roles: Sequence[Array]) -> Array:
    """Launch a kernel that keeps `count` results, a norm and then sums, and finish those."""
    xp, table = device_module(), tile_table(*roles)
    blocks = max(1, min(table.tiles, MOST_PARTIALS))
    partials, results = xp.empty((count, blocks), np.float64), xp.empty(count, np.float64)
    launch(function, blocks, table.rows, tag_of(dtype_of(roles[0])), partials)
    launch(_finish, count, partials, results)
    return results


@streaming
@float64_kernel
def _norm_tiles(table: Array, like: float, partials: Array) -> None:
    squares = NO_SQUARES
    for tile in range(cuda.blockIdx.x, tile_count(table), cuda.gridDim.x):
        tensor, start, stop = find_tile(table, tile)
        addresses = (table[tensor][ADDRESSES],)
        place = spread_place(start, stop)
        while place.first < stop:
            # With only the resident blocks at work, one batch each would not fill the bus.
            second = next_place(place, like)
            for (value,) in load_batch(addresses, place, like) + load_batch(
                addresses, second, like
            ):
                squares = add_square(squares, value)
            place = next_place(second, like)
    keep_norm(partials, 0, squares)


@streaming
@kernel
def _scale_tiles(table: Array, like: float, scales: tuple[float, float]) -> None:
    tensor, start, stop = find_tile(table, cuda.blockIdx.x)
    addresses = (table[tensor][ADDRESSES],)
    place = wide_place(addresses, start, stop, like)
    while place.first < stop:
        batch = load_batch(addresses, place, like)
        for _ in range(len(batch)):
            batch = rotated(batch, (batch[0][0] * scales[0] * scales[1],))
        store_batch(addresses, place, batch, like)
        place = next_place(place, like)


@streaming
@float64_kernel
def _measure_tiles(table: Array, like: float, partials: Array) -> None:
    squares, products, average_squares, nonzeros = NO_SQUARES, 0.0, 0.0, 0.0
    for tile in range(cuda.blockIdx.x, tile_count(table), cuda.gridDim.x):
        tensor, start, stop = find_tile(table, tile)
        addresses = table[tensor][ADDRESSES], table[tensor][ADDRESSES + 1]
        place = spread_place(start, stop)
        while place.first < stop:
            for grad, average in load_batch(addresses, place, like):
                g, b = np.float64(grad), np.float64(average)
                squares = add_square(squares, grad)
                products += g * b
                average_squares += b * b
                nonzeros += 1.0 if g != 0 else 0.0
            place = next_place(place, like)
    keep_norm(partials, 0, squares)
    keep_sum(partials, 1, products)
    keep_sum(partials, 2, average_squares)
    keep_sum(partials, 3, nonzeros)


@float64_kernel
def _finish(partials: Array, results: Array) -> None:
    row = cuda.blockIdx.x
    result = sum_of(partials[row]) if row else norm_of(partials[row])
    if cuda.threadIdx.x == 0:
        results[row] = result
