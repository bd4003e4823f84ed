"""The float types that arrays are stored in, and the type that arithmetic on each is done in."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from fastopt_kernels.arrays import Array

DType: TypeAlias = np.dtype[Any]

FLOAT16, FLOAT32, FLOAT64 = map(np.dtype, ("float16", "float32", "float64"))
BFLOAT16 = np.dtype([("bfloat16", "uint16")])
"""NumPy has none. This record needs no other package, and cannot be mistaken for an integer."""

SIXTEEN_BIT = (BFLOAT16, FLOAT16)
STORED = (FLOAT32, FLOAT64, *SIXTEEN_BIT)

_TAGS = {
    BFLOAT16: np.uint16(0),
    FLOAT16: np.int16(0),
    FLOAT32: np.float32(0),
    FLOAT64: np.float64(0),
}


def arithmetic_dtype(stored: DType) -> DType:
    return FLOAT32 if stored.itemsize == 2 else stored


def dtype_name(dtype: DType) -> str:
    return "bfloat16" if dtype == BFLOAT16 else str(dtype)


def tag_of(stored: DType) -> Any:
    """A scalar whose type tells a kernel how an array is stored. Numba has no 16-bit floats."""
    return _TAGS[stored]


def raw(array: Array) -> Array:
    """A bfloat16 array as its bits, which CuPy can copy between layouts. Any other as it is."""
    return array.view("uint16") if array.dtype == BFLOAT16 else array
