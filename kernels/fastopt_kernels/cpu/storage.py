"""The loads and stores around a first-order formula, for arrays of any stored type.

`tags` has a `tag_of` for the gradient and for each written array. Where all are 16-bit, a vector
holds its even elements and then its odd ones. Neighbours share a 32-bit word in memory, so that
order needs only shifts and masks, where the natural one needs shuffles across registers.
"""

from __future__ import annotations

from typing import Any, TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastopt_kernels.cpu.lanes import LANES, call_llvm
from fastopt_kernels.formulas import rounding
from fastopt_kernels.formulas.rounding import HALF_WORD, WORD, is_16_bit, shaped_like
from fastopt_kernels.formulas.storage import broadcast, flush, load_at, select_lanes, store_at
from fastopt_kernels.noise import COUNTER_STEP

Numbering: TypeAlias = int | tuple[int, int, int]
"""What decides the noise of element i. If its C-order index is i, the tensor's key, and vectors
must then start at even elements. Otherwise (key, first, stride), for the index first + i · stride.
"""


@intrinsic  # type: ignore[untyped-decorator]
def rounds(_: Any, tags: Any) -> Any:
    """Whether any written array is 16-bit, as a constant."""
    return types.boolean(tags), lambda *_: ir.IntType(1)(_rounds(tags))


@intrinsic  # type: ignore[untyped-decorator]
def strided_numbering(_: Any, tags: Any, numbering: Any) -> Any:
    """Only the key if nothing is rounded, so that strided and dense steps share one compilation."""

    def generate(_context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return arguments[1] if _rounds(tags) else builder.extract_value(arguments[1], 0)

    return (numbering if _rounds(tags) else types.int64)(tags, numbering), generate


@intrinsic  # type: ignore[untyped-decorator]
def load_step(_: Any, addresses: Any, tags: Any, at: Any, like: Any) -> Any:
    """The gradient's vector at a position, and a tuple of the written arrays', as `like`."""
    before = types.UniTuple(like, addresses.count - 1)
    result = types.Tuple((like, before))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        kind, values = context.get_value_type(like), []
        for address, tag in zip(cgutils.unpack_tuple(builder, arguments[0]), tags, strict=True):
            stored = shaped_like(kind, context.get_value_type(tag))
            value = load_at(builder, address, arguments[2], stored)
            if is_16_bit(tag):
                word = _into_top_halves(builder, value, _is_paired(tags))
                value = rounding.from_word(builder, word, tag)
            values.append(builder.fpext(value, kind))
        rest = context.make_tuple(builder, before, values[1:])
        return context.make_tuple(builder, result, [values[0], rest])

    return result(addresses, tags, at, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_step(
    _: Any, c: Any, values: Any, addresses: Any, tags: Any, at: Any, index: Any, numbering: Any
) -> Any:
    """Store a formula's results: `flushed`, and rounded stochastically where they are 16-bit.

    They go to the position `at`, and have the noise of the tensor's elements from `index` on.
    """
    written_tags = list(tags)[1:]
    if [value.dtype for value in values] != list(map(rounding.widened_type, written_tags)):
        return None  # A formula that widened float32 to float64 then fails to compile.

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        results, starts = (cgutils.unpack_tuple(builder, arguments[i]) for i in (1, 2))
        kind, (at, index, numbering) = results[0].type, arguments[4:]
        for role, (value, tag) in enumerate(zip(results, written_tags, strict=True)):
            is_slot = role >= c.instance_class.first_slot
            if is_slot and tag != rounding.BFLOAT16_TAG:
                value = flush(context, builder, value, values.dtype)
            if is_16_bit(tag):
                word = rounding.to_word(builder, value, tag)
                top, bottom = _halves(builder, word, _is_paired(tags))
                flushes = is_slot and tag == rounding.BFLOAT16_TAG
                noise = _noise(builder, kind, index, numbering, role)
                value = _rounded(builder, top, bottom, tag, noise, flushes)
            store_at(builder, starts[1 + role], at, value)

    return types.void(c, values, addresses, tags, types.int64, types.int64, numbering), generate


@intrinsic  # type: ignore[untyped-decorator]
def stage(_: Any, addresses: Any, tags: Any, origin: Any, first: Any, end: Any) -> Any:
    """The addresses of vectors on the stack: each array's elements from `first` to `end`, in zeros.

    Lane 0 stands for the element `origin`.
    """

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        copies = []
        for address, tag in zip(cgutils.unpack_tuple(builder, arguments[0]), tags, strict=True):
            zeros = ir.VectorType(context.get_value_type(tag), LANES)(None)
            copies.append(builder.ptrtoint(cgutils.alloca_once_value(builder, zeros), address.type))
            in_array, in_copy, size = _span(builder, address, copies[-1], tag, *arguments[2:])
            cgutils.raw_memcpy(builder, in_copy, in_array, size, 1)
        return context.make_tuple(builder, addresses, copies)

    return addresses(addresses, tags, *[types.int64] * 3), generate


@intrinsic  # type: ignore[untyped-decorator]
def unstage(
    _: Any, copies: Any, addresses: Any, tags: Any, origin: Any, first: Any, end: Any
) -> Any:
    """Copy those elements back, to the written arrays alone."""

    def generate(_context: Any, builder: Any, _: Any, arguments: Any) -> None:
        sources, targets = (cgutils.unpack_tuple(builder, each) for each in arguments[:2])
        for copy, address, tag in [*zip(sources, targets, tags, strict=True)][1:]:
            in_array, in_copy, size = _span(builder, address, copy, tag, *arguments[3:])
            cgutils.raw_memcpy(builder, in_array, in_copy, size, 1)

    return types.void(copies, addresses, tags, *[types.int64] * 3), generate


def _span(
    builder: Any, address: Any, copy: Any, tag: Any, origin: Any, first: Any, end: Any
) -> tuple[Any, Any, Any]:
    """Pointers to the staged elements in an array and in its copy, and their size in bytes."""
    width = first.type(tag.bitwidth // 8)

    def pointer(start: Any, index: Any) -> Any:
        return builder.inttoptr(builder.add(start, builder.mul(index, width)), cgutils.voidptr_t)

    size = builder.mul(builder.sub(end, first), width)
    return pointer(address, first), pointer(copy, builder.sub(first, origin)), size


def _rounded(builder: Any, top: Any, bottom: Any, tag: Any, noise: Any, flushes: bool) -> Any:
    """The end of `narrow`, and bfloat16's `flush`, with no mask, which LLVM would repack."""
    halves = top.type
    size = builder.and_(top, halves(0x7FFF))
    excess = call_llvm("usub.sat", builder, bottom, noise)
    room = call_llvm("usub.sat", builder, halves(rounding.LARGEST[tag]), size)
    goes_out = call_llvm("umin", builder, call_llvm("umin", builder, excess, room), halves(1))
    value = builder.add(top, goes_out)
    if not flushes:
        return value
    return builder.and_(value, builder.ashr(builder.sub(halves(0x7F), size), halves(15)))


def _rounds(tags: Any) -> bool:
    return any(map(is_16_bit, list(tags)[1:]))


def _is_paired(tags: Any) -> bool:
    return all(map(is_16_bit, tags))


def _into_top_halves(builder: Any, stored: Any, paired: bool) -> Any:
    if not paired:
        return rounding.into_top_half(builder, stored)
    words = ir.VectorType(WORD, stored.type.count // 2)
    pairs = builder.bitcast(stored, words)
    even, odd = builder.shl(pairs, words(16)), builder.and_(pairs, words(0xFFFF0000))
    return select_lanes(builder, even, range(stored.type.count), odd)


def _halves(builder: Any, word: Any, paired: bool) -> tuple[Any, Any]:
    """The words' top halves and their bottom halves, in the elements' natural order."""
    if not paired:
        return rounding.halves(builder, word)
    count = word.type.count // 2
    even, odd = (select_lanes(builder, word, range(i, i + count)) for i in (0, count))
    shift, result = even.type(16), shaped_like(word.type, HALF_WORD)
    alternating = [lane + lane % 2 * result.count for lane in range(result.count)]

    def interleaved(low: Any, high: Any) -> Any:
        return select_lanes(
            builder, builder.bitcast(low, result), alternating, builder.bitcast(high, result)
        )

    return interleaved(builder.lshr(even, shift), odd), interleaved(even, builder.shl(odd, shift))


def _noise(builder: Any, kind: Any, at: Any, numbering: Any, role: int) -> Any:
    """A role's noise, for the vector at a position."""
    is_dense, count = isinstance(numbering.type, ir.IntType), kind.count
    numbers = (
        [numbering, WORD(0), WORD(1)] if is_dense else cgutils.unpack_tuple(builder, numbering)
    )
    key, first, stride = (builder.trunc(number, WORD) for number in numbers)
    index = builder.add(first, builder.mul(builder.trunc(at, WORD), stride))
    if is_dense:  # Each hash then serves both of its elements.
        firsts = broadcast(builder, rounding.counter_at(builder, key, index), count // 2)
        offsets = firsts.type([pair * COUNTER_STEP % (1 << 32) for pair in range(count // 2)])
        hashes = rounding.pair_hash(builder, builder.add(firsts, offsets), role)
        return builder.bitcast(hashes, shaped_like(kind, HALF_WORD))
    keys, firsts, strides = (broadcast(builder, number, count) for number in (key, index, stride))
    indices = builder.add(firsts, builder.mul(strides, strides.type(list(range(count)))))
    return rounding.noise_at(builder, keys, indices, role)
