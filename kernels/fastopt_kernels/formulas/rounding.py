"""Generates the code between 16-bit storage and float32. `generic/rounding.py` explains it.

Each function takes LLVM values, scalars or vectors alike. `tag` is the Numba type of a `tag_of`.
Only integer and float32 instructions are used, so no processor needs any for 16-bit floats.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from fastopt_kernels.noise import COUNTER_STEP, MIXER, role_multiplier

BFLOAT16_TAG, FLOAT16_TAG = types.uint16, types.int16
HALF_WORD, WORD = ir.IntType(16), ir.IntType(32)

LARGEST = {BFLOAT16_TAG: 0x7F7F, FLOAT16_TAG: 0x7BFF}
_SIGN, _MAGNITUDE = 0x80000000, 0x7FFFFFFF
_BIAS_GAP = 112 << 23  # Between float32's exponent and float16's.


def shaped_like(model: Any, element: Any) -> Any:
    """The type `element`, or a vector of it if the type `model` is a vector."""
    return ir.VectorType(element, model.count) if isinstance(model, ir.VectorType) else element


def is_16_bit(tag: Any) -> bool:
    return tag in LARGEST


def widened_type(tag: Any) -> Any:
    return types.float32 if is_16_bit(tag) else tag


def widen(builder: Any, stored: Any, tag: Any) -> Any:
    """A 16-bit value as float32, which is exact. Any other as it is."""
    return from_word(builder, into_top_half(builder, stored), tag) if is_16_bit(tag) else stored


def narrow(builder: Any, value: Any, tag: Any, noise: Any = None) -> Any:
    """A value as it is stored. If that is in 16 bits, it rounds by the noise, or to the nearest."""
    if not is_16_bit(tag):
        return value
    top, bottom = halves(builder, to_word(builder, value, tag))
    if noise is None:
        noise = builder.sub(top.type(0x8000), builder.and_(top, top.type(1)))
    has_room = _below(builder, builder.and_(top, top.type(0x7FFF)), LARGEST[tag])
    goes_out = builder.and_(has_room, builder.icmp_unsigned(">", bottom, noise))
    return builder.add(top, builder.zext(goes_out, top.type))


def into_top_half(builder: Any, stored: Any) -> Any:
    words = shaped_like(stored.type, WORD)
    return builder.shl(builder.zext(stored, words), words(16))


def halves(builder: Any, word: Any) -> tuple[Any, Any]:
    """The top one and the bottom one."""
    half = shaped_like(word.type, HALF_WORD)
    return builder.trunc(builder.lshr(word, word.type(16)), half), builder.trunc(word, half)


def from_word(builder: Any, word: Any, tag: Any) -> Any:
    """The float32 that the top half stands for. The bottom half must be zero."""
    words, floats = word.type, shaped_like(word.type, ir.FloatType())
    if tag == BFLOAT16_TAG:
        return builder.bitcast(word, floats)
    size = builder.and_(word, words(_MAGNITUDE))
    gap = builder.select(_below(builder, size, 0x7C000000), words(_BIAS_GAP), words(2 * _BIAS_GAP))
    normal = builder.add(builder.lshr(size, words(3)), gap)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-40)), words)
    bits = builder.select(_below(builder, size, 0x04000000), subnormal, normal)
    return builder.bitcast(builder.or_(bits, builder.and_(word, words(_SIGN))), floats)


def to_word(builder: Any, value: Any, tag: Any) -> Any:
    words, floats = shaped_like(value.type, WORD), value.type
    bits = builder.bitcast(value, words)
    if tag == BFLOAT16_TAG:
        return bits
    size = builder.and_(bits, words(_MAGNITUDE))
    normal = builder.shl(builder.sub(size, words(_BIAS_GAP)), words(3))
    subnormal = builder.fptosi(builder.fmul(builder.bitcast(size, floats), floats(2.0**40)), words)
    word = builder.select(_below(builder, size, 0x38800000), subnormal, normal)  # 2⁻¹⁴
    beyond = builder.select(_below(builder, size, 0x7F800001), words(0x7C000000), words(0x7E000000))
    word = builder.select(_below(builder, size, 0x47800000), word, beyond)  # 2¹⁶
    return builder.or_(word, builder.and_(bits, words(_SIGN)))


def noise_at(builder: Any, key: Any, index: Any, role: int) -> Any:
    """An element's 16 random bits, as `noise.py` defines them."""
    hashed = pair_hash(builder, counter_at(builder, key, index), role)
    shift = builder.shl(builder.and_(index, index.type(1)), index.type(4))
    return builder.trunc(builder.lshr(hashed, shift), shaped_like(index.type, HALF_WORD))


def counter_at(builder: Any, key: Any, index: Any) -> Any:
    pair = builder.lshr(index, index.type(1))
    return builder.add(key, builder.mul(pair, index.type(COUNTER_STEP)))


def pair_hash(builder: Any, counter: Any, role: int) -> Any:
    """LLVM computes only once what several roles' hashes have in common."""

    def folded(word: Any, shift: int) -> Any:
        return builder.xor(word, builder.lshr(word, word.type(shift)))

    mixed = folded(builder.mul(folded(counter, 16), counter.type(MIXER)), 15)
    return folded(builder.mul(mixed, counter.type(role_multiplier(role))), 16)


def _below(builder: Any, size: Any, limit: int) -> Any:
    return builder.icmp_signed("<", size, size.type(limit))
