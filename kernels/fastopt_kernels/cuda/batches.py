"""Loads and stores that keep enough bytes in flight to fill the memory bus.

A thread waits for a load before it stores, and cannot start its next load before that store, which
might alias. So a loop over single elements leaves the bus idle. Here a thread takes a *batch* at a
time: 16 bytes of each array, all loaded before any is used::

    place = wide_place(addresses, start, stop, like)
    while place.first < stop:
        batch = load_batch(addresses, place, like)
        for _ in range(len(batch)):
            batch = rotated(batch, updated(batch[0]))
        store_batch(addresses, place, batch, like)
        place = next_place(place, like)

A batch is a tuple of elements, and an element a tuple with its value in each array. Tuples stay in
registers. A `like` argument is there for its type alone, and may be a 16-bit `tag_of`: such values
are float32 in the batch, and are stored rounded to the nearest.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastopt_kernels.cuda.runtime import BLOCK, cuda, device_function
from fastopt_kernels.formulas.rounding import WORD, is_16_bit, narrow, noise_at, widen, widened_type

Batch = tuple[tuple[float, ...], ...]

WIDE_BYTES = 16
_GLOBAL_MEMORY = 1  # NVVM's address space


class Place(NamedTuple):
    """Where a thread's batch lies. Either way, a warp's accesses are coalesced."""

    first: int
    stop: int  # Elements from here on read as zero, and are not stored.
    is_wide: bool  # Its elements are adjacent and move as one. Otherwise they are `BLOCK` apart.


def _length(like: Any) -> int:
    return int(WIDE_BYTES * 8 // like.bitwidth)


@intrinsic  # type: ignore[untyped-decorator]
def batch_length(_: Any, like: Any) -> Any:
    return types.int64(like), lambda *_: cgutils.intp_t(_length(like))


@device_function
def spread_place(start: int, stop: int) -> Place:
    """This thread's first batch, as its block works from `start` to `stop` at any addresses.

    A reduction takes this one, so that the order of its sums does not depend on the alignment.
    """
    return Place(start + cuda.threadIdx.x, stop, False)


@device_function
def wide_place(addresses: tuple[int, ...], start: int, stop: int, like: float) -> Place:
    """`spread_place`, or a wide one if the arrays are aligned and the range holds whole batches."""
    misfit = (start | stop) & (batch_length(like) - 1)
    for address in addresses:
        misfit |= address & (WIDE_BYTES - 1)
    first = start + cuda.threadIdx.x * (1 if misfit else batch_length(like))
    return Place(first, stop, misfit == 0)


@device_function
def next_place(place: Place, like: float) -> Place:
    return Place(place.first + BLOCK * batch_length(like), place.stop, place.is_wide)


@device_function
def rotated(batch: Batch, element: tuple[float, ...]) -> Batch:
    """The batch without its first element and with a new last one: how a loop replaces them all."""
    return (*batch[1:], element)


@intrinsic  # type: ignore[untyped-decorator]
def load_batch(_: Any, addresses: Any, place: Any, like: Any) -> Any:
    """The batch at a place in the arrays at `addresses`."""
    batch = _batch_type(addresses, like)
    return batch(addresses, place, like), partial(_load, [like] * addresses.count)


@intrinsic  # type: ignore[untyped-decorator]
def load_widened_batch(_: Any, addresses: Any, place: Any, like: Any, tags: Any) -> Any:
    """`load_batch` for arrays that each have a tag. The narrower ones give under 16 bytes."""
    return _batch_type(addresses, like)(addresses, place, like, tags), partial(_load, tags)


@intrinsic  # type: ignore[untyped-decorator]
def store_batch(_: Any, addresses: Any, place: Any, batch: Any, like: Any) -> Any:
    if batch != _batch_type(addresses, like):
        return None  # A formula that widened float32 to float64 then fails to compile.
    generate = partial(_store, [like] * addresses.count, False)
    return types.void(addresses, place, batch, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_rounded_batch(
    _: Any, addresses: Any, place: Any, batch: Any, tags: Any, key: Any, indices: Any
) -> Any:
    """`store_batch`, rounding by the noise of a key and the elements' C-order indices."""
    if batch != _batch_type(addresses, widened_type(tags[0])):
        return None
    return types.void(addresses, place, batch, tags, key, indices), partial(_store, tags, True)


def _batch_type(addresses: Any, like: Any) -> Any:
    return types.UniTuple(types.UniTuple(widened_type(like), addresses.count), _length(like))


def _load(tags: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    batch = signature.return_type
    access = _Access(context, builder, arguments[0], arguments[1], tags, batch.count)
    cells = [cgutils.alloca_once_value(builder, vector(None)) for vector in access.vectors]
    with builder.if_else(access.is_wide) as (wide, spread):
        with wide:
            for cell, (pointer, size) in zip(cells, access.wide_pointers(), strict=True):
                builder.store(builder.load(pointer, align=size), cell)
        with spread:
            for position, pointers in access.spread_pointers():
                for cell, pointer in zip(cells, pointers, strict=True):
                    vector, value = builder.load(cell), builder.load(pointer)
                    builder.store(builder.insert_element(vector, value, position), cell)
    vectors, elements = [builder.load(cell) for cell in cells], []
    scalar = context.get_value_type(batch.dtype.dtype)
    for i in access.positions:
        values = [
            builder.fpext(widen(builder, builder.extract_element(vector, i), tag), scalar)
            for vector, tag in zip(vectors, tags, strict=True)
        ]
        elements.append(context.make_tuple(builder, batch.dtype, values))
    return context.make_tuple(builder, batch, elements)


def _store(tags: Any, stochastic: bool, context: Any, builder: Any, _: Any, arguments: Any) -> None:
    elements = cgutils.unpack_tuple(builder, arguments[2])
    access = _Access(context, builder, arguments[0], arguments[1], tags, len(elements))
    vectors = [vector(None) for vector in access.vectors]
    for i, element in zip(access.positions, elements, strict=True):
        for role, value in enumerate(cgutils.unpack_tuple(builder, element)):
            noise = None
            if stochastic and is_16_bit(tags[role]):
                words = arguments[4], builder.extract_value(arguments[5], i.constant)
                key, index = (builder.trunc(word, WORD) for word in words)
                noise = noise_at(builder, key, index, role)
            stored = narrow(builder, value, tags[role], noise)
            vectors[role] = builder.insert_element(vectors[role], stored, i)
    with builder.if_else(access.is_wide) as (wide, spread):
        with wide:
            for vector, (pointer, size) in zip(vectors, access.wide_pointers(), strict=True):
                builder.store(vector, pointer, align=size)
        with spread:
            for position, pointers in access.spread_pointers():
                for vector, pointer in zip(vectors, pointers, strict=True):
                    builder.store(builder.extract_element(vector, position), pointer)


class _Access:
    """Generates the pointers to a batch.

    Attributes:
        vectors: The LLVM type of each array's part of the batch.
        positions: The indices into those.
        pointers: To the batch's first element in each array.
    """

    def __init__(
        self, context: Any, builder: Any, addresses: Any, place: Any, tags: Any, length: int
    ) -> None:
        self._builder = builder
        self._first, self._stop, self.is_wide = cgutils.unpack_tuple(builder, place)
        self._bytes = [length * tag.bitwidth // 8 for tag in tags]
        self.vectors = [ir.VectorType(context.get_value_type(tag), length) for tag in tags]
        self.positions = [cgutils.int32_t(i) for i in range(length)]
        self.pointers = []
        for address, vector in zip(
            cgutils.unpack_tuple(builder, addresses), self.vectors, strict=True
        ):
            generic = builder.inttoptr(address, vector.element.as_pointer())
            array = builder.addrspacecast(generic, vector.element.as_pointer(_GLOBAL_MEMORY))
            self.pointers.append(builder.gep(array, [self._first]))

    def wide_pointers(self) -> list[tuple[Any, int]]:
        """Each with the bytes that it points to, which are also its alignment."""
        return [
            (self._builder.bitcast(pointer, vector.as_pointer(_GLOBAL_MEMORY)), size)
            for pointer, vector, size in zip(self.pointers, self.vectors, self._bytes, strict=True)
        ]

    def spread_pointers(self) -> Iterator[tuple[Any, list[Any]]]:
        """For each position. The code that the caller generates for it runs only before `stop`."""
        builder = self._builder
        remaining = builder.sub(self._stop, self._first)
        for position in self.positions:
            offset = cgutils.intp_t(position.constant * BLOCK)
            with builder.if_then(builder.icmp_signed("<", offset, remaining)):
                yield position, [builder.gep(pointer, [offset]) for pointer in self.pointers]
