"""Between 16-bit storage and float32, on whole arrays. `formulas/rounding.py` compiles the same.

To round, a float32 is first written as a 32-bit word: the top half is its 16-bit neighbour towards
zero, and the bottom half is how far it lies towards the other. Adding 16 random bits then carries
into the top half with just that probability.
"""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.dtypes import BFLOAT16, FLOAT16, DType
from fastopt_kernels.noise import COUNTER_STEP, MIXER, role_multiplier


def widened(array: Array) -> Array:
    """A 16-bit array as float32, which is exact. Any other as it is."""
    if array.dtype == BFLOAT16:
        return (array.view("uint16").astype("uint32") << 16).view("float32")
    return array.astype("float32") if array.dtype == FLOAT16 else array


@ieee_silently
def noise_for(array: Array, key: int, role: int) -> Array:
    """16 random bits for each element, as `noise.py` defines them."""
    index = namespace(array).arange(array.size).astype("uint32").reshape(array.shape)
    return noise_at(index * COUNTER_STEP + key, role)


def noise_at(counters: Array, role: int) -> Array:
    hashed = (counters ^ counters >> 16) * MIXER
    return (hashed ^ hashed >> 15) * role_multiplier(role) >> 16


@ieee_silently
def store(target: Array, values: Array, noise: Array | None = None) -> None:
    """Fill an array. If it is 16-bit, float32 values round by the noise, or else to the nearest."""
    if target.itemsize != 2:
        target[...] = values
        return
    word, largest = _as_word(values, target.dtype)
    if noise is None:
        noise = 0x7FFF + (word >> 16 & 1)  # A tie goes to the even neighbour.
    # What has no finite neighbour further out is cut short, so NaN and infinity pass too.
    word = namespace(target).where(word & 0x7FFFFFFF < largest, word + noise, word)
    target.view("uint16")[...] = (word >> 16).astype("uint16")


def _as_word(values: Array, dtype: DType) -> tuple[Array, int]:
    """The values' words, and the word of the dtype's largest number."""
    bits = values.view("uint32")
    if dtype == BFLOAT16:
        return bits, 0x7F7F0000
    where, size = namespace(values).where, abs(values)
    normal = ((bits & 0x7FFFFFFF) - (112 << 23)) << 3  # The exponent's bias falls from 127 to 15.
    word = where(size < 2.0**-14, (size * 2.0**40).astype("uint32"), normal)
    beyond = 0x7C000000 | (size != size).astype("uint32") << 25
    return where(size < 2.0**16, word, beyond) | bits & 0x80000000, 0x7BFF0000
