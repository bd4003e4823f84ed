"""Quick intake for the two places where the full checks would cost more than the arithmetic.

Neither refuses anything. Whatever they cannot vouch for goes through `Call`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt._intake.call import FLOATS, Call
from fastopt._intake.overlap import Footprint
from fastopt_kernels.arrays import Array, address, addresses_of, is_device_array
from fastopt_kernels.table import Column

_C_ORDER_ALIGNED_WRITABLE = 0x1 | 0x100 | 0x400  # NumPy's flag bits.


def are_plain(values: Sequence[Any]) -> bool:
    """Whether all are disjoint, writable, C-ordered NumPy arrays of one shape and float type."""
    first = values[0]
    if type(first) is not np.ndarray or first.dtype not in FLOATS:
        return False
    dtype, shape, owned = first.dtype, first.shape, True
    for value in values:
        if type(value) is not np.ndarray or value.dtype is not dtype or value.shape != shape:
            return False
        flags = value.flags
        if ~flags.num & _C_ORDER_ALIGNED_WRITABLE:
            return False
        owned = owned and flags.owndata
    if owned:
        return len(set(map(id, values))) == len(values)
    starts = sorted(addresses_of(values))
    return all(starts[i] - starts[i - 1] >= first.nbytes for i in range(1, len(starts)))


class RepeatedInputs:
    """Takes in one input for each of many written arrays, call after call.

    An input that is laid out like one which was read earlier, without a copy, is fit too. Only
    its address is then needed, and that is tested for overlap and alignment in bulk.

    Args:
        names: What to call each input in errors.
        likes: The written array whose shape, dtype and layout each must have. They share a dtype.
        footprint: The memory that the inputs must stay clear of.
    """

    def __init__(self, names: Sequence[str], likes: Column, footprint: Footprint) -> None:
        self._names = names
        self._likes = likes
        self._itemsize = likes[0].itemsize
        self._footprint = footprint
        self._fit_layouts: list[object] = [None] * len(likes)

    def read(self, call: Call, positions: list[int], values: list[Any]) -> Column:
        """Take in `values` for the written arrays at `positions`. Overlaps are refused here."""
        arrays: dict[int, Array] = {}

        def array_at(i: int) -> Array:
            if i not in arrays:
                position = positions[i]
                arrays[i] = call.read(self._names[position], values[i], self._likes[position])
            return arrays[i]

        tensor_type = getattr(sys.modules.get("torch"), "Tensor", None)
        # Another library's device array is always read in full, which joins its stream to ours.
        trusts_tensors = call.device is None or call.is_led_by_tensor
        fit_layouts = self._fit_layouts
        found: list[int] = []
        for position, value in zip(positions, values, strict=True):
            layout: object = None
            start = 0
            if type(value) is np.ndarray:
                layout, start = (value.dtype, value.shape, value.strides), address(value)
            elif type(value) is tensor_type:
                if trusts_tensors:
                    layout, start = _locate_tensor(value)
            elif is_device_array(value) and not call.is_led_by_tensor:
                layout = (value.dtype, value.shape, value.strides, value.device.id)
                start = address(value)
            if not start or layout != fit_layouts[position]:
                checked = address(array_at(len(found)))
                fit_layouts[position] = layout if checked == start else None
                start = checked
            found.append(start)

        addresses, sizes = np.array(found, np.int64), self._likes.take(positions).sizes
        doubtful = self._footprint.may_overlap(addresses, addresses + sizes * self._itemsize)
        for i in np.flatnonzero(doubtful | (addresses % self._itemsize != 0)).tolist():
            addresses[i] = address(array_at(i))
        call.refuse_overlaps(self._footprint)
        return Column(array_at, sizes, addresses)


def _locate_tensor(tensor: Any) -> tuple[object, int]:
    try:
        place = tensor.is_cpu or tensor.device
        layout = (tensor.dtype, place, tensor.shape, tensor.stride())
        return layout, 0 if tensor.is_neg() else tensor.data_ptr()
    except RuntimeError:  # A sparse tensor has no address.
        return None, 0
