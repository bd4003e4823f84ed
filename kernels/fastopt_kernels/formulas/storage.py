"""Intrinsics that load and store elements by address, for tuples of any length.

Numba cannot build a tuple in a loop, so these unroll such loops as they generate code. A `like`
argument is there for its type alone, and so are `tags`: a `tag_of` for each address.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastopt_kernels.formulas.rounding import (
    is_16_bit,
    narrow,
    noise_for,
    shaped_like,
    widen,
    widened_type,
)


def _alignment(builder: Any) -> int | None:
    """Memory-mapped weights may lie at any address. On a GPU that would mean loading bytes."""
    return None if builder.module.triple.startswith("nvptx") else 1


def _element(builder: Any, address: Any, index: Any, kind: Any) -> Any:
    """A pointer to the element at `index`, or to the vector that starts with it."""
    scalars = builder.inttoptr(address, getattr(kind, "element", kind).as_pointer())
    return builder.bitcast(builder.gep(scalars, [index], inbounds=True), kind.as_pointer())


def _load(builder: Any, address: Any, index: Any, kind: Any) -> Any:
    return builder.load(_element(builder, address, index, kind), align=_alignment(builder))


def _store(builder: Any, address: Any, index: Any, value: Any) -> None:
    builder.store(value, _element(builder, address, index, value.type), align=_alignment(builder))


def broadcast(builder: Any, value: Any, count: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, 1)(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, count)([0] * count))


@intrinsic  # type: ignore[untyped-decorator]
def load_each(_: Any, addresses: Any, index: Any, like: Any) -> Any:
    """The tuple of the elements at `index` in the arrays at `addresses`."""
    result = types.UniTuple(like, addresses.count)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        values = [
            _load(builder, address, arguments[1], context.get_value_type(like))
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
            _store(builder, address, arguments[1], value)

    return types.void(addresses, index, values, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def load_widened(_: Any, addresses: Any, tags: Any, index: Any, like: Any) -> Any:
    """`load_each` for arrays that may each be stored in a narrower type than that of `like`."""
    result = types.UniTuple(like, addresses.count)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        wanted, values = context.get_value_type(like), []
        for address, tag in zip(cgutils.unpack_tuple(builder, arguments[0]), tags, strict=True):
            stored = shaped_like(wanted, context.get_value_type(tag))
            value = widen(builder, _load(builder, address, arguments[2], stored), tag)
            values.append(builder.fpext(value, wanted))
        return context.make_tuple(builder, result, values)

    return result(addresses, tags, index, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_rounded(
    _: Any, addresses: Any, tags: Any, index: Any, values: Any, counter: Any, counter_step: Any
) -> Any:
    """`store_each`, rounding stochastically by the counter `counter + index * counter_step`."""
    scalars = [getattr(value, "dtype", value) for value in values]
    if scalars != list(map(widened_type, tags)):
        return None  # A formula that widened float32 to float64 then fails to compile.

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        targets, new_values = (cgutils.unpack_tuple(builder, arguments[i]) for i in (0, 3))
        for role, (address, tag, value) in enumerate(zip(targets, tags, new_values, strict=True)):
            if is_16_bit(tag):  # LLVM computes once what the roles' hashes have in common.
                counters = _counters(builder, value.type, arguments[2], *arguments[4:])
                value = narrow(builder, value, tag, noise_for(builder, counters, role))
            _store(builder, address, arguments[2], value)

    word = types.int64
    return types.void(addresses, tags, word, values, word, word), generate


def _counters(builder: Any, kind: Any, *words: Any) -> Any:
    """The counter of the element at an index, or those of the vector that starts with it."""
    index, counter, step = (builder.trunc(word, cgutils.int32_t) for word in words)
    first = builder.add(counter, builder.mul(index, step))
    if not isinstance(kind, ir.VectorType):
        return first
    lanes = shaped_like(kind, cgutils.int32_t)(list(range(kind.count)))
    offsets = builder.mul(lanes, broadcast(builder, step, kind.count))
    return builder.add(broadcast(builder, first, kind.count), offsets)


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
