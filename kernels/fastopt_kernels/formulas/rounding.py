"""Generates the code between 16-bit storage and float32. `generic/rounding.py` explains it.

Each function takes LLVM values, scalars or vectors alike. `tag` is the Numba type of a `tag_of`.
Only integer and float32 instructions are used, so no processor needs any for 16-bit floats.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types

from fastopt_kernels.noise import MIXER, role_multiplier

_BFLOAT16, _FLOAT16 = types.uint16, types.int16
_HALF_WORD, _WORD, _FLOAT = ir.IntType(16), ir.IntType(32), ir.FloatType()
_SIGN, _MAGNITUDE = 0x80000000, 0x7FFFFFFF
_BIAS_GAP = 112 << 23  # Between float32's exponent and float16's.


def shaped_like(model: Any, element: Any) -> Any:
    """The type `element`, or a vector of it if the type `model` is a vector."""
    return ir.VectorType(element, model.count) if isinstance(model, ir.VectorType) else element


def is_16_bit(tag: Any) -> bool:
    return tag in (_BFLOAT16, _FLOAT16)


def widened_type(tag: Any) -> Any:
    return types.float32 if is_16_bit(tag) else tag


def widen(builder: Any, stored: Any, tag: Any) -> Any:
    """A 16-bit value as float32, which is exact. Any other as it is."""
    if not is_16_bit(tag):
        return stored
    words, floats = shaped_like(stored.type, _WORD), shaped_like(stored.type, _FLOAT)
    word = builder.shl(builder.zext(stored, words), words(16))
    if tag == _BFLOAT16:
        return builder.bitcast(word, floats)
    size = builder.and_(word, words(_MAGNITUDE))
    gap = builder.select(_below(builder, size, 0x7C000000), words(_BIAS_GAP), words(2 * _BIAS_GAP))
    normal = builder.add(builder.lshr(size, words(3)), gap)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-40)), words)
    bits = builder.select(_below(builder, size, 0x04000000), subnormal, normal)
    return builder.bitcast(builder.or_(bits, builder.and_(word, words(_SIGN))), floats)


def noise_for(builder: Any, counter: Any, role: int) -> Any:
    """16 random bits for a 32-bit counter, as `noise.py` defines them."""
    words = counter.type
    hashed = builder.mul(builder.xor(counter, builder.lshr(counter, words(16))), words(MIXER))
    hashed = builder.xor(hashed, builder.lshr(hashed, words(15)))
    return builder.lshr(builder.mul(hashed, words(role_multiplier(role))), words(16))


def narrow(builder: Any, value: Any, tag: Any, noise: Any = None) -> Any:
    """A value as it is stored. If that is in 16 bits, it rounds by the noise, or to the nearest."""
    if not is_16_bit(tag):
        return value
    words = shaped_like(value.type, _WORD)
    word, largest = builder.bitcast(value, words), 0x7F7F0000
    if tag == _FLOAT16:
        word, largest = _float16_word(builder, word), 0x7BFF0000
    if noise is None:
        noise = builder.add(builder.and_(builder.lshr(word, words(16)), words(1)), words(0x7FFF))
    has_room = _below(builder, builder.and_(word, words(_MAGNITUDE)), largest)
    word = builder.add(word, builder.select(has_room, noise, words(0)))
    return builder.trunc(builder.lshr(word, words(16)), shaped_like(words, _HALF_WORD))


def _float16_word(builder: Any, bits: Any) -> Any:
    words, floats = bits.type, shaped_like(bits.type, _FLOAT)
    size = builder.and_(bits, words(_MAGNITUDE))
    normal = builder.shl(builder.sub(size, words(_BIAS_GAP)), words(3))
    subnormal = builder.fptosi(builder.fmul(builder.bitcast(size, floats), floats(2.0**40)), words)
    word = builder.select(_below(builder, size, 0x38800000), subnormal, normal)  # 2⁻¹⁴
    beyond = builder.select(_below(builder, size, 0x7F800001), words(0x7C000000), words(0x7E000000))
    word = builder.select(_below(builder, size, 0x47800000), word, beyond)  # 2¹⁶
    return builder.or_(word, builder.and_(bits, words(_SIGN)))


def _below(builder: Any, size: Any, limit: int) -> Any:
    return builder.icmp_signed("<", size, size.type(limit))
