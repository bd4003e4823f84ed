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
    block_norm,
    block_sum,
    finish_norms,
    norm_of,
    root,
    sum_of,
)
from fastopt_kernels.cuda.runtime import cuda, float64_kernel, kernel, launch, narrowed, streaming
from fastopt_kernels.cuda.tiles import (
    ADDRESSES,
    TileTable,
    find_tile,
    tile_count,
    tile_table,
)
from fastopt_kernels.dtypes import arithmetic_dtype, tag_of
from fastopt_kernels.interface.first_order import split_scale
from fastopt_kernels.table import dtype_of


def global_norm(arrays: Sequence[Array]) -> Array:
    table = tile_table(arrays)
    partials = device_module().empty(_partial_count(table), np.float64)
    launch(_norm_tiles, partials.size, table.rows, tag_of(dtype_of(arrays)), partials)
    return finish_norms(partials)


def scale(arrays: Sequence[Array], factor: float) -> None:
    table, dtype = tile_table(arrays), dtype_of(arrays)
    scales = narrowed(split_scale(factor), arithmetic_dtype(dtype))
    launch(_scale_tiles, table.ends[-1], table.rows, tag_of(dtype), scales)


def measure(grads: Sequence[Array], averages: Sequence[Array]) -> Array:
    xp, table = device_module(), tile_table(grads, averages)
    blocks = _partial_count(table)
    partials, results = xp.empty((4, blocks), np.float64), xp.empty(4, np.float64)
    launch(_measure_tiles, blocks, table.rows, tag_of(dtype_of(grads)), partials)
    launch(_finish_measures, results.size, partials, results)
    return results


def _partial_count(table: TileTable) -> int:
    return max(1, min(table.ends[-1], MOST_PARTIALS))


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
    norm = block_norm(root(squares))
    if cuda.threadIdx.x == 0:
        partials[cuda.blockIdx.x] = norm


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
    results = (
        block_norm(root(squares)),
        block_sum(products),
        block_sum(average_squares),
        block_sum(nonzeros),
    )
    if cuda.threadIdx.x < len(results):
        partials[cuda.threadIdx.x, cuda.blockIdx.x] = results[cuda.threadIdx.x]


@float64_kernel
def _finish_measures(partials: Array, results: Array) -> None:
    row = cuda.blockIdx.x
    result = sum_of(partials[row]) if row else norm_of(partials[row])
    if cuda.threadIdx.x == 0:
        results[row] = result
