"""Intrinsics that load and store elements by address, for tuples of any length.

Numba cannot build a tuple in a loop, so these unroll such loops as they generate code. A `like`
argument is there for its type alone.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic


def _alignment(builder: Any) -> int | None:
    """Memory-mapped weights may lie at any address. On a GPU that would mean loading bytes."""
    return None if builder.module.triple.startswith("nvptx") else 1


def _element(context: Any, builder: Any, address: Any, index: Any, like: Any) -> Any:
    """A pointer to the element at `index`, or to the vector that starts with it."""
    value = context.get_value_type(like)
    scalars = builder.inttoptr(address, getattr(value, "element", value).as_pointer())
    return builder.bitcast(builder.gep(scalars, [index], inbounds=True), value.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def load_each(_: Any, addresses: Any, index: Any, like: Any) -> Any:
    """The tuple of the elements at `index` in the arrays at `addresses`."""
    result = types.UniTuple(like, addresses.count)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values = [
            builder.load(
                _element(context, builder, address, arguments[1], like), align=_alignment(builder)
            )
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
            element = _element(context, builder, address, arguments[1], like)
            builder.store(value, element, align=_alignment(builder))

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


@intrinsic  # type: ignore[untyped-decorator]
def flushed(_: Any, c: Any, values: Any) -> Any:
    """A formula's results, with zero for each slot that is below the least normal number."""
    least_normal = float(
        np.finfo(str(getattr(values.dtype, "dtype", values.dtype))).smallest_normal
    )

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        items = cgutils.unpack_tuple(builder, arguments[1])
        for position in range(c.instance_class.first_slot, len(items)):
            item = items[position]
            size = context.get_function(abs, values.dtype(values.dtype))(builder, [item])
            is_tiny = builder.fcmp_ordered("<", size, item.type(least_normal))
            items[position] = builder.select(is_tiny, item.type(0), item)
        return context.make_tuple(builder, values, items)

    return values(c, values), generate
