"""Intrinsics that let a kernel work from addresses and from tuples of any length.

Numba cannot build a tuple in a loop, so these unroll such loops as they generate code. A `like`
argument is there for its type alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastopt_kernels.arrays import DATA_OFFSET, Array
from fastopt_kernels.cpu.runtime import kernel


def _element(context: Any, builder: Any, address: Any, index: Any, scalar: Any) -> Any:
    pointer = builder.inttoptr(address, context.get_value_type(scalar).as_pointer())
    return builder.gep(pointer, [index], inbounds=True)


@intrinsic  # type: ignore[untyped-decorator]
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to scalars of the type of `like`, for `numba.carray`."""
    result = types.CPointer(like)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def load_each(_: Any, addresses: Any, index: Any, like: Any) -> Any:
    """The tuple of the elements at `index` in the arrays at `addresses`."""
    result = types.UniTuple(like, addresses.count)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values = [
            builder.load(_element(context, builder, address, arguments[1], like))
            for address in cgutils.unpack_tuple(builder, arguments[0])
        ]
        return context.make_tuple(builder, result, values)

    return result(addresses, index, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_each(_: Any, addresses: Any, index: Any, values: Any, like: Any) -> Any:
    """Store one value at `index` in each of the arrays at `addresses`."""
    if list(values) != [like] * addresses.count:
        return None  # A formula that widened float32 to float64 then fails to compile.

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        targets, new_values = (cgutils.unpack_tuple(builder, arguments[i]) for i in (0, 2))
        for address, value in zip(targets, new_values, strict=True):
            builder.store(value, _element(context, builder, address, arguments[1], like))

    return types.void(addresses, index, values, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def as_tuple(_: Any, values: Any, like: Any) -> Any:
    """A one-dimensional array's values as a tuple, named or not, of the type of `like`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        array = context.make_array(values)(context, builder, arguments[0])
        items = [
            builder.load(
                cgutils.get_item_pointer(context, builder, values, array, [cgutils.intp_t(i)])
            )
            for i in range(like.count)
        ]
        return context.make_tuple(builder, like, items)

    return like(values, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def narrowed(_: Any, values: Any, like: Any) -> Any:
    """A named tuple of float64, with each field cast to the type of `like`."""
    result = types.NamedUniTuple(like, values.count, values.instance_class)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        items = [
            context.cast(builder, item, values.dtype, like)
            for item in cgutils.unpack_tuple(builder, arguments[0])
        ]
        return context.make_tuple(builder, result, items)

    return result(values, like), generate


@kernel
def data_addresses(ids: tuple[int, ...]) -> Any:
    """`arrays.address` for the NumPy arrays with these ids, which the caller must keep alive."""
    return load_each(ids, DATA_OFFSET // 8, np.int64(0))


@kernel
def tensor_at(table: Array, position: int) -> int:
    """Which tensor of an address table holds this position of the long array."""
    low, high = 0, table.shape[1]
    while low < high:
        middle = (low + high) // 2
        if table[0, middle] <= position:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def piece(table: Array, tensor: int, start: int, stop: int) -> tuple[int, int]:
    """The range of a tensor's own indices that falls in a range of the long array."""
    begins = table[0, tensor - 1] if tensor else 0
    return max(start, begins) - begins, min(stop, table[0, tensor]) - begins
