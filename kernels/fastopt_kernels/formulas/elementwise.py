"""What a first-order formula may use, beside + - * / < > & and `abs`.

These are the forms for whole arrays. `compiled.py` has those for one element, and `cpu/lanes.py`
those for a SIMD vector.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import numpy as np

from fastopt_kernels.arrays import Array, is_device_array, namespace


class Constants(NamedTuple):
    """Numbers of one dtype. A literal would widen float32 to float64."""

    zero: Any
    one: Any
    largest: Any
    shrink: Any  # 2⁻⁸⁰ in float32, which leaves room to add four billion of the largest squares.
    grow: Any
    least_normal: Any
    vanished: Any  # The most that a sum can have lost to underflow, for a gain of 0.001.
    negligible_eps: Any  # An eps below this would not outweigh the root of that.


@cache
def constants_of(dtype: np.dtype[Any]) -> Constants:
    limits = np.finfo(dtype)
    grow = 2.0 ** (limits.maxexp * 5 // 8)
    least = float(limits.smallest_normal)
    numbers = [0, 1, limits.max, 1 / grow, grow, least, 1024 * least, 32 * least**0.5]
    return Constants(*np.array(numbers, dtype))


def constants(like: Array) -> Constants:
    return constants_of(like.dtype)


def sqrt(values: Array) -> Array:
    return namespace(values).sqrt(values)


def where(condition: Array, if_true: Array, if_false: Array) -> Array:
    return namespace(condition).where(condition, if_true, if_false)


def none_negative(values: Array) -> bool:
    """It may be false when in doubt: for -0 or NaN, or where finding out would wait for a GPU."""
    return not (is_device_array(values) or (values < 0).any())


def larger_sum(total: Array, other: Array) -> Array:
    """The larger of two sums of `squares.py`, or NaN if either is, which `max` may not give."""
    zero = constants(total).zero
    excess = where((total < zero) | (other < zero), other - total, total - other)
    return where((excess > zero) | (total != total), total, other)
