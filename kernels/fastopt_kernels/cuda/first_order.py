"""Applies any first-order formula to any number of tensors, with a launch for each set of settings.

The kernels take bare addresses, which serves every shape and dense layout with one compilation.
Coefficients travel with the launch. They then take no registers, and the table of addresses is the
same from step to step, so it stays on the device.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastopt_kernels.arrays import Array, is_aligned
from fastopt_kernels.cuda.batches import (
    Place,
    load_batch,
    next_place,
    rotated,
    store_batch,
    wide_place,
)
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    cuda,
    device_function,
    kernel,
    launch,
    narrowed,
    streaming,
)
from fastopt_kernels.cuda.tiles import ADDRESSES, TILES, find_tile, on_device, tile_table
from fastopt_kernels.formulas.compiled import apply
from fastopt_kernels.formulas.storage import as_tuple, flushed
from fastopt_kernels.interface.first_order import Coefficients, split_scale

Addresses = tuple[int, ...]
Scales = tuple[float, ...]

_LONE_TILE = 4 * BLOCK  # With no table to search, smaller tiles spread a tensor over more blocks.


def step(
    coefficients: Coefficients, grad: Array, written: Sequence[Array], grad_scale: float = 1.0
) -> None:
    dtype, size = grad.dtype, grad.size
    c, scales = narrowed(coefficients, dtype), narrowed(split_scale(grad_scale), dtype)
    addresses = tuple([array.data.ptr for array in (grad, *written)])
    launch(_step_one, -(-size // _LONE_TILE), c, scales, addresses, size)


def step_many(
    coefficients: Sequence[Coefficients],
    choices: Sequence[int],
    grads: Sequence[Array],
    written: Sequence[Sequence[Array]],
    grad_scale: float,
) -> None:
    if len(grads) == 1:
        step(coefficients[choices[0]], grads[0], [role[0] for role in written], grad_scale)
        return
    if len(coefficients) == 1:
        table = tile_table(grads, *written)
        ends = [int(table[-1, TILES])]
    else:  # The tensors that share coefficients are put together, for one launch.
        table = tile_table(grads, *written, order=np.argsort(choices, kind="stable"))
        last_rows = np.bincount(choices, minlength=len(coefficients)).cumsum()
        ends = np.append(0, table[:, TILES])[last_rows].tolist()
    dtype, rows, roles = written[0][0].dtype, on_device(table), (0,) * (1 + len(written))
    scales = narrowed(split_scale(grad_scale), dtype)
    for c, first, end in zip(coefficients, [0, *ends], ends, strict=False):
        launch(_step_tiles, end - first, narrowed(c, dtype), scales, roles, rows, first)


def step_strided(
    coefficients: Coefficients, grad: Array, written: Sequence[Array], grad_scale: float = 1.0
) -> None:
    """CuPy copies whatever is not in C order, there and back."""
    dtype = written[0].dtype

    def dense(array: Array) -> Array:
        fits = array.dtype == dtype and array.flags.c_contiguous and is_aligned(array)
        return array if fits else array.astype(dtype, "C")

    copies = list(map(dense, written))
    step(coefficients, dense(grad), copies, grad_scale)
    for array, copy in zip(written, copies, strict=True):
        if copy is not array:
            array[...] = copy


@streaming
@kernel
def _step_one(c: Coefficients, scales: Scales, addresses: Addresses, size: int) -> None:
    start = int(np.int64(cuda.blockIdx.x)) * _LONE_TILE
    place = wide_place(addresses, start, min(start + _LONE_TILE, size), scales[0])
    while place.first < place.stop:
        _step_batch(c, scales, addresses, place)
        place = next_place(place, scales[0])


@streaming
@kernel
def _step_tiles(
    c: Coefficients, scales: Scales, roles: Addresses, table: Array, first_tile: int
) -> None:
    """A block for each tile. `roles` is there for its length."""
    tensor, start, stop = find_tile(table, first_tile + cuda.blockIdx.x)
    addresses = table[tensor, ADDRESSES:]
    place = wide_place(as_tuple(addresses, roles), start, stop, scales[0])
    while place.first < place.stop:
        # Reading the addresses again from the cache spares the registers that would keep them.
        _step_batch(c, scales, as_tuple(addresses, roles), place)
        place = next_place(place, scales[0])


@device_function
def _step_batch(c: Coefficients, scales: Scales, addresses: Addresses, place: Place) -> None:
    """The gradient's address comes first."""
    like = scales[0]
    grads, batch = load_batch(addresses[:1], place, like), load_batch(addresses[1:], place, like)
    for (g,) in grads:
        batch = rotated(batch, flushed(c, apply(c, g * scales[0] * scales[1], batch[0])))
    store_batch(addresses[1:], place, batch, like)
