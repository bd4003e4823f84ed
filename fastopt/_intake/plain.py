"""Quick tests for arrays that a kernel can take as they are, in calls that keep nothing.

None refuses anything. Whatever they cannot vouch for goes through `Call`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from operator import sub
from typing import Any

import numpy as np

from fastopt._intake.call import FLOATS
from fastopt_kernels.arrays import Array, addresses_of, device_module, is_device_array
from fastopt_kernels.dtypes import BFLOAT16

_PLAIN = 0x1 | 0x400  # NumPy's flags for C order and writability.
_OWNS_DATA = 0x4


def are_plain(first: Any, others: Sequence[Any], dtypes: Sequence[Any] = FLOATS) -> bool:
    """Whether all are disjoint, writable, C-ordered NumPy arrays of one shape and float type."""
    kind = np.ndarray
    if type(first) is not kind or (dtype := first.dtype) not in dtypes:
        return False
    shape, common_flags = first.shape, first.flags.num & (_PLAIN | _OWNS_DATA)
    for value in others:
        if type(value) is not kind or value.dtype is not dtype or value.shape != shape:
            return False
        common_flags &= value.flags.num
    if common_flags == _PLAIN | _OWNS_DATA:
        return len({id(first), *map(id, others)}) > len(others)
    if common_flags != _PLAIN:
        return False
    starts = sorted(addresses_of([first, *others]))
    return all(starts[i] - starts[i - 1] >= first.nbytes for i in range(1, len(starts)))


def as_plain_bfloat16(first: Any, others: Sequence[Any]) -> list[Array]:
    """Arrays of `ml_dtypes.bfloat16` viewed as ours, if they `are_plain`. Otherwise none."""
    ml_dtypes = sys.modules.get("ml_dtypes")
    if ml_dtypes and are_plain(first, others, [ml_dtypes.bfloat16]):
        return [array.view(BFLOAT16) for array in (first, *others)]
    return []


def are_plain_on_device(values: Sequence[Any]) -> bool:
    """`are_plain` for aligned CuPy arrays, which can be launched on as CuPy stands."""
    first = values[0]
    if not is_device_array(first) or first.dtype not in FLOATS:
        return False
    cuda, kind, dtype, shape = device_module().cuda, type(first), first.dtype, first.shape
    device, width, starts = cuda.runtime.getDevice(), dtype.itemsize, []
    for value in values:
        if type(value) is not kind or value.dtype is not dtype or value.shape != shape:
            return False
        pointer = value.data
        if pointer.device_id != device or pointer.ptr % width or not value.flags.c_contiguous:
            return False
        starts.append(pointer.ptr)
    starts.sort()
    are_apart = starts[0] != 0 and min(map(sub, starts[1:], starts)) >= first.nbytes
    return are_apart and not cuda.get_current_stream(device).is_capturing()


def plain_leaves(tree: Any, *, written: bool) -> list[Array]:
    """The leaves of a flat tree of NumPy float arrays, or none. If written, they are disjoint."""
    entries = tree.values() if type(tree) is dict else tree
    leaves = list(entries) if type(tree) in (dict, list, tuple) else [tree]
    if set(map(type, leaves)) != {np.ndarray} or not {a.dtype for a in leaves}.issubset(FLOATS):
        return []
    if not written:
        return leaves
    needed = _PLAIN | _OWNS_DATA
    owners = {id(array) for array in leaves if array.flags.num & needed == needed}
    return leaves if len(owners) == len(leaves) else []
