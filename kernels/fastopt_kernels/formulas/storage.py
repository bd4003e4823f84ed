"""Intrinsics that load and store elements by address, for tuples of any length.

Numba cannot build a tuple in a loop, so these unroll such loops as they generate code. A `like`
argument is there for its type alone.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastopt_kernels.formulas.rounding import (
    narrow,
    widen,
    widened_type,
)


def _element(builder: Any, address: Any, index: Any, kind: Any) -> Any:
    """A pointer to the element at `index`, or to the vector that starts with it."""
    scalars = builder.inttoptr(address, getattr(kind, "element", kind).as_pointer())
    return builder.bitcast(builder.gep(scalars, [index], inbounds=True), kind.as_pointer())


def load_at(builder: Any, address: Any, index: Any, kind: Any) -> Any:
    """Memory-mapped weights may lie at any address, so no alignment is promised."""
    return builder.load(_element(builder, address, index, kind), align=1)


def store_at(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, _element(builder, address, index, value.type), align=1)


def broadcast(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, 1)(None), value, cgutils.int32_t(0))
    return select_lanes(builder, first, [0] * count)


def select_lanes(builder: Any, vector: Any, lanes: Sequence[int], more: Any = None) -> Any:
    """Some lanes of a vector, which those of `more` follow."""
    indices = ir.VectorType(cgutils.int32_t, len(lanes))(list(lanes))
    return builder.shuffle_vector(vector, vector if more is None else more, indices)


@intrinsic  # type: ignore[untyped-decorator]
def load_each(_: Any, addresses: Any, index: Any, like: Any) -> Any:
    """The tuple of the elements at `index` in the arrays at `addresses`."""
    result = types.UniTuple(like, addresses.count)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values = [
            load_at(builder, address, arguments[1], context.get_value_type(like))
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
            store_at(builder, address, arguments[1], value)

    return types.void(addresses, index, values, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def widened(_: Any, stored: Any) -> Any:
    """An element, which has the type of its array's tag, as a float."""

    def generate(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return widen(builder, arguments[0], stored)

    return widened_type(stored)(stored), generate


@intrinsic  # type: ignore[untyped-decorator]
def nearest(_: Any, value: Any, tag: Any) -> Any:
    """The inverse of `widened`: the element that is nearest to a float."""

    def generate(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return narrow(builder, arguments[0], tag)

    return tag(widened_type(tag), tag), generate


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

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        items, first = cgutils.unpack_tuple(builder, arguments[1]), c.instance_class.first_slot
        items[first:] = [flush(context, builder, item, values.dtype) for item in items[first:]]
        return context.make_tuple(builder, values, items)

    return values(c, values), generate


def flush(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """`kind` is the value's Numba type: a float, or a vector of them."""
    least_normal = float(np.finfo(str(getattr(kind, "dtype", kind))).smallest_normal)
    size = context.get_function(abs, kind(kind))(builder, [value])
    is_tiny = builder.fcmp_ordered("<", size, value.type(least_normal))
    return builder.select(is_tiny, value.type(0), value)
