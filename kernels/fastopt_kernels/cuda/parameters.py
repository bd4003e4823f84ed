"""A launch's arguments, laid out as the parameters of a kernel that Numba compiled.

Numba flattens tuples, and passes an array as the fields of its struct: two null pointers that a
kernel never reads, the size, the itemsize, the address, the shape and the strides in bytes. The
driver takes a pointer to each parameter, and knows their sizes, so here each has a slot of 8 bytes.
"""

from __future__ import annotations

import ctypes
import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba import types
from numba.np.numpy_support import as_dtype

from fastopt_kernels.arrays import LARGEST, Array, is_device_array

_SLOT_BYTES = 8
_MOST_PARAMETERS = 1024  # A launch carries 4 KiB.
_CODES = {"b1": "?", "f2": "e", "f4": "f", "f8": "d", "i1": "b", "i2": "h", "i4": "i", "i8": "q"}
_CODES |= {"u1": "B", "u2": "H", "u4": "I", "u8": "Q"}
_NUMBERS = {bool, int, float, *(np.dtype(code).type for code in "?efdbhilqBHILQ")}


@dataclass(slots=True)
class Narrowed:
    """An argument that its kernel sees as the tuple `numbers`, with each one cast to `dtype`."""

    numbers: tuple[float, ...]
    dtype: np.dtype[Any]

    def cast(self) -> Any:
        """That tuple. A launch spares itself the making of it, and casts as it packs."""
        with np.errstate(all="ignore"):
            return tuple.__new__(type(self.numbers), np.array(self.numbers, self.dtype))


def narrowed(numbers: tuple[float, ...], dtype: np.dtype[Any]) -> Narrowed:
    """An argument for a tuple of Python floats, named or not, that must not widen `dtype`."""
    argument = Narrowed(numbers, dtype)
    if not math.hypot(*numbers) <= LARGEST[dtype]:  # `struct` will not round to infinity.
        argument.numbers = argument.cast()
    return argument


def flatten(
    arguments: Iterable[Any], array_type: type[Array], kinds: list[object], values: list[object]
) -> None:
    """Append the parameters to `values`, and to `kinds` all that `numba_type` depends on."""
    for argument in arguments:
        kind = type(argument)
        if kind in _NUMBERS:
            kinds.append(kind)
            values.append(argument)
        elif isinstance(argument, array_type):
            size, width, strides = argument.size, argument.itemsize, argument.strides
            if strides == (width,):  # A dense vector. Asking for its flags would double the cost.
                kinds.append(argument.dtype.char)
                values += (size, width, argument.data.ptr, size, width)
            else:
                kinds.append((argument.dtype.char, len(strides), argument.flags.c_contiguous))
                values += (size, width, argument.data.ptr, *argument.shape, *strides)
        elif kind is Narrowed:
            numbers = argument.numbers
            kinds += (kind, type(numbers), len(numbers), argument.dtype.char)
            values += numbers
        elif isinstance(argument, tuple):
            kinds += (kind, len(argument))
            flatten(argument, array_type, kinds, values)
        else:
            raise TypeError(f"a kernel takes device arrays, numbers and tuples; got {kind}")


def numba_type(argument: Any) -> Any:
    if is_device_array(argument):
        layout = "C" if argument.flags.c_contiguous else "A"
        return types.Array(numba.from_dtype(argument.dtype), argument.ndim, layout)
    if isinstance(argument, Narrowed):
        return numba_type(argument.cast())
    if isinstance(argument, tuple):
        return types.BaseTuple.from_types(list(map(numba_type, argument)), type(argument))
    return numba.typeof(argument)


def layout_of(signature: Iterable[Any]) -> struct.Struct:
    """What packs the `values` of `flatten` into `Slots`, for arguments of these Numba types."""
    return struct.Struct("=" + "".join(map(_format, signature)))


def _format(kind: Any) -> str:
    if isinstance(kind, types.Array):
        return f"{2 * _SLOT_BYTES}x{3 + 2 * kind.ndim}q"  # Padding is packed as zeros.
    if isinstance(kind, types.BaseTuple):
        return "".join(map(_format, kind))
    dtype = as_dtype(kind)
    return f"{_CODES[dtype.str[1:]]}{_SLOT_BYTES - dtype.itemsize}x"


class Slots:
    """Room for one launch's parameters.

    Attributes:
        memory: The slots.
        address: That of an array of pointers to them, which is the driver's `kernelParams`.
    """

    def __init__(self) -> None:
        self.memory = (ctypes.c_uint64 * _MOST_PARAMETERS)()
        self._pointers = ctypes.addressof(self.memory) + _SLOT_BYTES * np.arange(_MOST_PARAMETERS)
        self.address: int = self._pointers.ctypes.data
