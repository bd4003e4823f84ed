"""Applies any first-order formula to any number of tensors, in one launch.

The kernels take bare addresses, which serves every shape and dense layout with one compilation.
Coefficients that all the tensors share travel with the launch. They then take no registers, and
nothing is uploaded while the tensors stay where they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from fastopt_kernels.arrays import (
    Array,
    device_module,
    ieee_silently,
    is_dense,
    same_layout,
)
from fastopt_kernels.cuda.batches import (
    Place,
    load_widened_batch,
    next_place,
    rotated,
    store_rounded_batch,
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
from fastopt_kernels.cuda.tiles import ADDRESSES, find_tile, tile_table
from fastopt_kernels.dtypes import DType, arithmetic_dtype, raw, tag_of
from fastopt_kernels.formulas.compiled import apply
from fastopt_kernels.formulas.storage import as_tuple, flushed
from fastopt_kernels.interface.first_order import Coefficients, split_scale
from fastopt_kernels.table import dtype_of

Addresses = tuple[int, ...]
Scales = tuple[float, ...]
Tags = tuple[Any, ...]
Axes = tuple[tuple[int, int], ...]  # From the innermost: each one's length, and stride in C order.

_LONE_TILE = 4 * BLOCK  # With no table to search, smaller tiles spread a tensor over more blocks.
_C_ORDER = ((0, 1),)  # The outermost axis's length is never needed.


def step(
    coefficients: Coefficients, grad: Array, written: Sequence[Array], key: int | None = None
) -> None:
    if key is not None:
        _step_dense(coefficients, [grad, *written], 1.0, key, _C_ORDER)
        return
    dtype, size = grad.dtype, grad.size
    c, scales = narrowed(coefficients, dtype), narrowed((1.0, 1.0), dtype)
    addresses = tuple([array.data.ptr for array in (grad, *written)])
    tags = narrowed((0.0,) * len(addresses), dtype)
    launch(_step_one, -(-size // _LONE_TILE), c, scales, tags, addresses, size, 0, _C_ORDER)


def step_many(
    coefficients: Sequence[Coefficients],
    choices: Sequence[int],
    grads: Sequence[Array],
    written: Sequence[Sequence[Array]],
    grad_scale: float,
    keys: Array | None = None,
) -> None:
    if len(grads) == 1:
        arrays, key = [role[0] for role in (grads, *written)], 0 if keys is None else int(keys[0])
        _step_dense(coefficients[choices[0]], arrays, grad_scale, key, _C_ORDER)
        return
    xp, table = device_module(), tile_table(grads, *written)
    dtype = arithmetic_dtype(dtype_of(written[0]))
    c, scales = narrowed(coefficients[0], dtype), narrowed(split_scale(grad_scale), dtype)
    tags = tuple([tag_of(dtype_of(role)) for role in (grads, *written)])
    # Keys change at every step, so they are not in the table. If nothing is rounded, any will do.
    key_rows = table.rows if keys is None else xp.asarray(keys.reshape(-1, 1))
    arguments = c, scales, tags, (0,) * len(tags), table.rows, key_rows
    if len(coefficients) == 1:
        launch(_step_tiles, table.tiles, *arguments)
    else:
        own = xp.asarray(_rows_of(coefficients, dtype).take(choices, axis=0))
        launch(_step_tiles_apart, table.tiles, *arguments, own)


@ieee_silently
def _rows_of(coefficients: Sequence[Coefficients], dtype: DType) -> Array:
    # `np.array` is slow to read named tuples.
    return np.fromiter(chain.from_iterable(coefficients), dtype).reshape(len(coefficients), -1)


def step_strided(
    coefficients: Coefficients,
    grad: Array,
    written: Sequence[Array],
    grad_scale: float = 1.0,
    key: int = 0,
) -> None:
    """CuPy copies whatever lacks the parameter's layout, or else C order, there and back."""
    xp, param = device_module(), written[0]
    model = param if is_dense(param) else xp.empty(param.shape, param.dtype)

    def dense(array: Array) -> Array:
        dtype = array.dtype if array.itemsize == 2 else arithmetic_dtype(param.dtype)
        if array.dtype == dtype and same_layout(array, model):
            return array
        copy = model if array is param else xp.empty_like(model, dtype)
        raw(copy)[...] = raw(array)
        return copy

    copies = list(map(dense, written))
    rounds = any(array.itemsize == 2 for array in written)
    axes = _axes_of(model) if rounds and not model.flags.c_contiguous else _C_ORDER
    _step_dense(coefficients, [dense(grad), *copies], grad_scale, key, axes)
    for array, copy in zip(written, copies, strict=True):
        if copy is not array:
            raw(array)[...] = raw(copy)


def _step_dense(
    coefficients: Coefficients, arrays: Sequence[Array], grad_scale: float, key: int, axes: Axes
) -> None:
    """Step one tensor, whose gradient comes first."""
    dtype, size = arithmetic_dtype(arrays[1].dtype), arrays[1].size
    c, scales = narrowed(coefficients, dtype), narrowed(split_scale(grad_scale), dtype)
    tags, addresses = zip(*[(tag_of(a.dtype), a.data.ptr) for a in arrays], strict=True)
    launch(_step_one, -(-size // _LONE_TILE), c, scales, tags, addresses, size, key, axes)


def _axes_of(dense: Array) -> Axes:
    shape = dense.shape
    inward = sorted(range(dense.ndim), key=dense.strides.__getitem__)
    return tuple((shape[axis], math.prod(shape[axis + 1 :])) for axis in inward)


@streaming
@kernel
def _step_one(
    c: Coefficients,
    scales: Scales,
    tags: Tags,
    addresses: Addresses,
    size: int,
    key: int,
    axes: Axes,
) -> None:
    start = int(np.int64(cuda.blockIdx.x)) * _LONE_TILE
    place = wide_place(addresses, start, min(start + _LONE_TILE, size), scales[0])
    while place.first < place.stop:
        _step_batch(c, scales, tags, addresses, place, key, axes)
        place = next_place(place, scales[0])


@streaming
@kernel
def _step_tiles(
    c: Coefficients,
    scales: Scales,
    tags: Tags,
    roles: Addresses,
    table: Array,
    keys: Array,
) -> None:
    """A block for each tile. `roles` is there for its length."""
    tensor, start, stop = find_tile(table, cuda.blockIdx.x)
    addresses = table[tensor, ADDRESSES:]
    place = wide_place(as_tuple(addresses, roles), start, stop, scales[0])
    while place.first < place.stop:
        # Reading the addresses again from the cache spares the registers that would keep them.
        _step_batch(c, scales, tags, as_tuple(addresses, roles), place, keys[tensor, 0], _C_ORDER)
        place = next_place(place, scales[0])


@kernel
def _step_tiles_apart(
    like: Coefficients,
    scales: Scales,
    tags: Tags,
    roles: Addresses,
    table: Array,
    keys: Array,
    coefficients: Array,
) -> None:
    """`_step_tiles`, with a row of coefficients for each tensor.

    Those take too many registers for `streaming`. Half as many threads still fill the bus, since
    each loads a batch of two arrays or more.
    """
    tensor, start, stop = find_tile(table, cuda.blockIdx.x)
    addresses = table[tensor, ADDRESSES:]
    place = wide_place(as_tuple(addresses, roles), start, stop, scales[0])
    while place.first < place.stop:
        c = as_tuple(coefficients[tensor], like)
        _step_batch(c, scales, tags, as_tuple(addresses, roles), place, keys[tensor, 0], _C_ORDER)
        place = next_place(place, scales[0])


@device_function
def _step_batch(
    c: Coefficients,
    scales: Scales,
    tags: Tags,
    addresses: Addresses,
    place: Place,
    key: int,
    axes: Axes,
) -> None:
    """The gradient's tag and address come first."""
    grads = load_widened_batch(addresses[:1], place, scales[0], tags[:1])
    batch = load_widened_batch(addresses[1:], place, scales[0], tags[1:])
    for (g,) in grads:
        batch = rotated(batch, flushed(c, apply(c, g * scales[0] * scales[1], batch[0])))
    # Only float32 is ever rounded, and its batches have four elements.
    first, gap = place.first, 1 if place.is_wide else BLOCK
    indices = (
        _index_at(first, axes),
        _index_at(first + gap, axes),
        _index_at(first + 2 * gap, axes),
        _index_at(first + 3 * gap, axes),
    )
    store_rounded_batch(addresses[1:], place, batch, tags[1:], key, indices)


@device_function
def _index_at(position: int, axes: Axes) -> int:
    """The C-order index of the element at this position in memory."""
    index = 0
    for axis in range(len(axes) - 1):
        length, stride = axes[axis]
        index += position % length * stride
        position //= length
    return index + position * axes[len(axes) - 1][1]
