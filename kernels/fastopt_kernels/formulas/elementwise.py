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
    shrink: (
        Any  # 2⁻⁸⁰ in float32: shrunk by this, four billion of the largest squares can be added.
    )
    grow: Any


@cache
def constants_of(dtype: np.dtype[Any]) -> Constants:
    limits = np.finfo(dtype)
    grow = 2.0 ** (limits.maxexp * 5 // 8)
    return Constants(*np.array([0, 1, limits.max, 1 / grow, grow], dtype))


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
