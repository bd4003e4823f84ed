"""One launch that applies any first-order formula to any number of tensors.

The kernels take bare addresses. That serves every shape and dense layout with one compilation,
and spares the DLPack exchange that each array argument costs.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastopt_kernels.arrays import Array, address, device_module, is_aligned
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    cuda,
    device_function,
    kernel,
    launch,
    narrowed,
)
from fastopt_kernels.cuda.tiles import ADDRESSES, TILE, TILES, find_tile, tile_table
from fastopt_kernels.formulas.compiled import apply
from fastopt_kernels.formulas.storage import as_tuple, flushed, load_each, store_each
from fastopt_kernels.interface.first_order import Coefficients, split_scale

Addresses = tuple[int, ...]
Scales = tuple[float, ...]


def step(
    coefficients: Coefficients, grad: Array, written: Sequence[Array], grad_scale: float = 1.0
) -> None:
    c, scales = narrowed(coefficients, grad.dtype), narrowed(split_scale(grad_scale), grad.dtype)
    blocks = -(-grad.size // TILE)
    launch(_step_one, blocks, c, scales, address(grad), tuple(map(address, written)), grad.size)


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
    dtype, table = written[0][0].dtype, tile_table(grads, *written)
    with np.errstate(all="ignore"):
        per_tensor = np.array(coefficients, dtype)[list(choices)]
    rule, roles = narrowed(coefficients[0], dtype), (0,) * len(written)
    scales = narrowed(split_scale(grad_scale), dtype)
    launch(_step_tiles, int(table[-1, TILES]), rule, roles, scales, *_uploaded(table, per_tensor))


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


def _uploaded(table: Array, coefficients: Array) -> tuple[Array, Array]:
    """Both on the device, by one copy that does not wait."""
    packed = np.concatenate([table.ravel().view(coefficients.dtype), coefficients.ravel()])
    on_device = device_module().asarray(packed)
    split = packed.size - coefficients.size
    return (
        on_device[:split].view(table.dtype).reshape(table.shape),
        on_device[split:].reshape(coefficients.shape),
    )


@kernel
def _step_one(c: Coefficients, scales: Scales, grad: int, written: Addresses, size: int) -> None:
    start = int(np.int64(cuda.blockIdx.x)) * TILE
    _step_tile(c, scales, grad, written, start, min(start + TILE, size))


@kernel
def _step_tiles(
    rule: Coefficients, roles: Addresses, scales: Scales, table: Array, coefficients: Array
) -> None:
    """A block for each tile. The types of `rule` and `roles` pick the formula."""
    tensor, start, stop = find_tile(table, cuda.blockIdx.x)
    c = as_tuple(coefficients[tensor], rule)
    grad, written = table[tensor, ADDRESSES], as_tuple(table[tensor, ADDRESSES + 1 :], roles)
    _step_tile(c, scales, grad, written, start, stop)


@device_function
def _step_tile(
    c: Coefficients, scales: Scales, grad: int, written: Addresses, start: int, stop: int
) -> None:
    # A constant stride needs fewer registers than the grid's, so more loads are in flight.
    like = scales[0]
    for i in range(start + cuda.threadIdx.x, stop, BLOCK):
        g = load_each((grad,), i, like)[0] * scales[0] * scales[1]
        values = apply(c, g, load_each(written, i, like))
        store_each(written, i, flushed(c, values), like)
