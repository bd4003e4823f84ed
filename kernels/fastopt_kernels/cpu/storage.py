"""The loads and stores around a first-order formula, for arrays of any stored type.

`tags` has a `tag_of` for the gradient and for each written array. Where all are 16-bit, a vector
holds its even elements and then its odd ones. Neighbours share a 32-bit word in memory, so that
order needs only shifts and masks, where the natural one needs shuffles across registers.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastopt_kernels.cpu.lanes import call_llvm
from fastopt_kernels.formulas import rounding
from fastopt_kernels.formulas.rounding import HALF_WORD, WORD, is_16_bit, shaped_like
from fastopt_kernels.formulas.storage import broadcast, flush, load_at, select_lanes, store_at
from fastopt_kernels.noise import COUNTER_STEP


class Numbering(NamedTuple):
    """What decides the noise of element i: the tensor's key, and the index `first + i * stride`."""

    key: Any
    first: Any
    stride: Any


@intrinsic  # type: ignore[untyped-decorator]
def load_step(_: Any, grad: Any, written: Any, tags: Any, index: Any, like: Any) -> Any:
    """The gradient at `index` and a tuple of the written arrays' values, in the type of `like`."""
    before = types.UniTuple(like, written.count)
    result = types.Tuple((like, before))

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        kind, values = context.get_value_type(like), []
        addresses = [arguments[0], *cgutils.unpack_tuple(builder, arguments[1])]
        for address, tag in zip(addresses, tags, strict=True):
            stored = shaped_like(kind, context.get_value_type(tag))
            value = load_at(builder, address, arguments[3], stored)
            if is_16_bit(tag):
                word = _into_top_halves(builder, value, _is_paired(kind, tags))
                value = rounding.from_word(builder, word, tag)
            values.append(builder.fpext(value, kind))
        rest = context.make_tuple(builder, before, values[1:])
        return context.make_tuple(builder, result, [values[0], rest])

    return result(grad, written, tags, index, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def store_step(
    _: Any, c: Any, values: Any, written: Any, tags: Any, index: Any, numbering: Any
) -> Any:
    """Store a formula's results: `flushed`, and rounded stochastically where they are 16-bit."""
    written_tags = list(tags)[1:]
    if [getattr(v, "dtype", v) for v in values] != list(map(rounding.widened_type, written_tags)):
        return None  # A formula that widened float32 to float64 then fails to compile.

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        results, addresses = (cgutils.unpack_tuple(builder, arguments[i]) for i in (1, 2))
        kind, at = results[0].type, arguments[4]
        rounded = [role for role, tag in enumerate(written_tags) if is_16_bit(tag)]
        noises = _noises(builder, kind, at, arguments[5], rounded) if rounded else {}
        for role, (value, tag) in enumerate(zip(results, written_tags, strict=True)):
            is_slot = role >= c.instance_class.first_slot
            if is_slot and tag != rounding.BFLOAT16_TAG:
                value = flush(context, builder, value, values.dtype)
            if role in noises:
                word = rounding.to_word(builder, value, tag)
                top, bottom = _halves(builder, word, _is_paired(kind, tags))
                flushes = is_slot and tag == rounding.BFLOAT16_TAG
                value = _rounded(builder, top, bottom, tag, noises[role], flushes)
            store_at(builder, addresses[role], at, value)

    return types.void(c, values, written, tags, types.int64, numbering), generate


def _rounded(builder: Any, top: Any, bottom: Any, tag: Any, noise: Any, flushes: bool) -> Any:
    """`rounding.rounded`, and bfloat16's `flush`, with no comparison: LLVM would repack its mask."""
    halves = top.type
    size = builder.and_(top, halves(0x7FFF))
    excess = call_llvm("usub.sat", builder, bottom, noise)
    room = call_llvm("usub.sat", builder, halves(rounding.LARGEST[tag]), size)
    goes_out = call_llvm("umin", builder, call_llvm("umin", builder, excess, room), halves(1))
    value = builder.add(top, goes_out)
    if not flushes:
        return value
    return builder.and_(value, builder.ashr(builder.sub(halves(0x7F), size), halves(15)))


def _is_paired(kind: Any, tags: Any) -> bool:
    return isinstance(kind, ir.VectorType) and all(map(is_16_bit, tags))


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


def _noises(builder: Any, kind: Any, at: Any, numbering: Any, roles: list[int]) -> dict[int, Any]:
    """Each role's noise, for the element or the vector at a position."""
    key, first, stride = (builder.trunc(n, WORD) for n in cgutils.unpack_tuple(builder, numbering))
    index = builder.add(first, builder.mul(builder.trunc(at, WORD), stride))
    if not isinstance(kind, ir.VectorType):
        return {role: rounding.noise_at(builder, key, index, role) for role in roles}

    count, result = kind.count, shaped_like(kind, HALF_WORD)
    cells = {role: cgutils.alloca_once(builder, result) for role in roles}
    is_even = builder.not_(builder.trunc(index, ir.IntType(1)))
    in_pairs = builder.and_(is_even, builder.icmp_signed("==", stride, WORD(1)))
    with builder.if_else(in_pairs, likely=True) as (adjacent, scattered):
        with adjacent:  # Each hash then serves both of its elements.
            firsts = broadcast(builder, rounding.counter_at(builder, key, index), count // 2)
            offsets = [pair * COUNTER_STEP % (1 << 32) for pair in range(count // 2)]
            counters = builder.add(firsts, firsts.type(offsets))
            for role, cell in cells.items():
                hashes = rounding.pair_hash(builder, counters, role)
                builder.store(builder.bitcast(hashes, result), cell)
        with scattered:
            keys, firsts, strides = (broadcast(builder, n, count) for n in (key, index, stride))
            indices = builder.add(firsts, builder.mul(strides, strides.type(list(range(count)))))
            for role, cell in cells.items():
                builder.store(rounding.noise_at(builder, keys, indices, role), cell)
    return {role: builder.load(cell) for role, cell in cells.items()}
