"""How a CPU kernel gets from arrays, and from a table of addresses, to their memory."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastopt_kernels.arrays import DATA_OFFSET, Array
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.formulas.storage import load_each


@intrinsic  # type: ignore[untyped-decorator]
def pointer(_: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to scalars of the type of `like`, for `numba.carray`."""
    result = types.CPointer(like)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(result))

    return result(address, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def cast_like(_: Any, value: Any, like: Any) -> Any:
    """A number in the type of `like`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return context.cast(builder, arguments[0], value, like)

    return like(value, like), generate


@intrinsic  # type: ignore[untyped-decorator]
def width_of(_: Any, like: Any) -> Any:
    """The bytes that a number of this type takes, as a constant."""
    return types.int64(like), lambda *_: cgutils.intp_t(like.bitwidth // 8)


@kernel
def data_addresses(ids: tuple[int, ...]) -> Any:
    """`arrays.address` for the NumPy arrays with these ids, which the caller must keep alive."""
    return load_each(ids, DATA_OFFSET // 8, np.int64(0))


@kernel
def tensor_at(table: Array, position: int) -> int:
    """Which tensor of an address table holds this position of the long array."""
    low, high = 0, table.shape[1]
    while low < high:
        middle = (low + high) // 2
        if table[0, middle] <= position:
            low = middle + 1
        else:
            high = middle
    return low


@kernel
def piece(table: Array, tensor: int, start: int, stop: int) -> tuple[int, int]:
    """The range of a tensor's own indices that falls in a range of the long array."""
    begins = table[0, tensor - 1] if tensor else 0
    return max(start, begins) - begins, min(stop, table[0, tensor]) - begins
