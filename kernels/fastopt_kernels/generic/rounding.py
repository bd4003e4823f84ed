"""Between 16-bit storage and float32, on whole arrays. `formulas/rounding.py` compiles the same.

To round, a float32 is first written as a 32-bit word: the top half is its 16-bit neighbour towards
zero, and the bottom half is how far it lies towards the other. That exceeds 16 random bits with
just the probability with which the value should go to the other.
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


def noise_for(array: Array, key: int, role: int) -> Array:
    """16 random bits for each element, as `noise.py` defines them."""
    return noise_at(key, namespace(array).arange(array.size), role).reshape(array.shape)


def noise_at(key: int, indices: Array, role: int) -> Array:
    indices = indices.astype("uint32")
    hashed = (indices >> 1) * COUNTER_STEP + key
    hashed = (hashed ^ hashed >> 16) * MIXER
    hashed = (hashed ^ hashed >> 15) * role_multiplier(role)
    return (hashed ^ hashed >> 16) >> (indices & 1) * 16 & 0xFFFF


@ieee_silently
def store(target: Array, values: Array, noise: Array | None = None) -> None:
    """Fill an array. If it is 16-bit, float32 values round by the noise, or else to the nearest."""
    if target.itemsize != 2:
        target[...] = values
        return
    word, largest = _as_word(values, target.dtype)
    top, bottom = word >> 16, word & 0xFFFF
    if noise is None:
        noise = 0x8000 - (top & 1)  # A tie goes to the even neighbour.
    # What has no finite neighbour further out is cut short, so NaN and infinity pass too.
    goes_out = (bottom > noise) & (top & 0x7FFF < largest)
    target.view("uint16")[...] = (top + goes_out).astype("uint16")


def _as_word(values: Array, dtype: DType) -> tuple[Array, int]:
    """The values' words, and the bits of the dtype's largest number."""
    bits = values.view("uint32")
    if dtype == BFLOAT16:
        return bits, 0x7F7F
    where, size = namespace(values).where, abs(values)
    normal = ((bits & 0x7FFFFFFF) - (112 << 23)) << 3  # The exponent's bias falls from 127 to 15.
    word = where(size < 2.0**-14, (size * 2.0**40).astype("uint32"), normal)
    beyond = 0x7C000000 | (size != size).astype("uint32") << 25
    return where(size < 2.0**16, word, beyond) | bits & 0x80000000, 0x7BFF
