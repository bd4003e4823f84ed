"""Quick intake for the two places where the full checks would cost more than the arithmetic.

Neither refuses anything. Whatever they cannot vouch for goes through `Call`.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import suppress
from operator import attrgetter
from typing import Any

import numpy as np

from fastopt._intake.call import FLOATS, Call, conforms
from fastopt._intake.overlap import Footprint
from fastopt_kernels.arrays import Array, address, addresses_of, is_device_array
from fastopt_kernels.table import Column

_PLAIN = 0x1 | 0x400  # NumPy's flags for C order and writability.
_OWNS_DATA = 0x4
_ARRAY_LAYOUT = attrgetter("dtype", "shape", "strides")
_DEVICE_ARRAY_LAYOUT = attrgetter("dtype", "shape", "strides", "device.id")


def are_plain(values: Sequence[Any]) -> bool:
    """Whether all are disjoint, writable, C-ordered NumPy arrays of one shape and float type."""
    first = values[0]
    if type(first) is not np.ndarray or first.dtype not in FLOATS:
        return False
    kind, dtype, shape, common_flags = np.ndarray, first.dtype, first.shape, _PLAIN | _OWNS_DATA
    for value in values:
        if type(value) is not kind or value.dtype is not dtype or value.shape != shape:
            return False
        common_flags &= value.flags.num
    if common_flags == _PLAIN | _OWNS_DATA:
        return len({*map(id, values)}) == len(values)
    if common_flags != _PLAIN:
        return False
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

    def read(
        self, call: Call, values: Sequence[Any], subset: list[int] | None = None
    ) -> tuple[Column, list[int]]:
        """Take in a value for each written array, or for a subset. Overlaps are refused here.

        Returns:
            The arrays, and which of them are large and were left in another layout or dtype.
        """
        positions = range(len(values)) if subset is None else subset
        likes = self._likes if subset is None else self._likes.take(subset)
        arrays: dict[int, Array] = {}
        strided = []

        def array_at(i: int) -> Array:
            if i not in arrays:
                name, like = self._names[positions[i]], self._likes[positions[i]]
                arrays[i] = call.read(name, values[i], like, any_layout=call.would_tile(like))
            return arrays[i]

        layouts, starts = _locate(call, values)
        fit = self._fit_layouts if subset is None else [self._fit_layouts[i] for i in subset]
        if layouts != fit or not all(starts):
            for i, position in enumerate(positions):
                if layouts[i] != fit[i] or not starts[i]:
                    checked = address(array_at(i))
                    fits = conforms(arrays[i], self._likes[position])
                    self._fit_layouts[position] = (
                        layouts[i] if fits and checked == starts[i] else None
                    )
                    starts[i] = checked
                    strided += [] if fits else [i]

        addresses, sizes = np.array(starts, np.int64), likes.sizes
        doubtful = self._footprint.may_overlap(addresses, addresses + sizes * self._itemsize)
        if call.device is not None:  # Only there must elements be aligned.
            doubtful |= addresses % self._itemsize != 0
        for i in doubtful.nonzero()[0].tolist():
            if i not in arrays:  # It was fit, but may be misaligned.
                arrays[i] = call.conformed(array_at(i), likes[i])
                addresses[i] = address(arrays[i])
        call.refuse_overlaps(self._footprint)
        return Column(array_at, sizes, addresses), strided

    def read_strided(self, call: Call, values: Sequence[Any], subset: list[int] | None) -> Column:
        """The same for written arrays that are not dense, whose inputs may have any layout."""
        positions = range(len(values)) if subset is None else subset
        arrays = [
            call.read(self._names[i], value, self._likes[i], any_layout=True)
            for i, value in zip(positions, values, strict=True)
        ]
        call.refuse_overlaps(self._footprint)
        return Column.of(arrays)


def _locate(call: Call, values: Sequence[Any]) -> tuple[list[object], list[int]]:
    """Each value's layout and address, or None and 0 unless all are of one familiar kind."""
    kinds = set(map(type, values))
    on_host, torch = call.device is None, sys.modules.get("torch")
    if kinds == {np.ndarray}:
        return list(map(_ARRAY_LAYOUT, values)), addresses_of(values)
    # Another library's device array is always read in full, which joins its stream to ours.
    if len(kinds) == 1 and is_device_array(values[0]) and not call.is_led_by_tensor:
        return list(map(_DEVICE_ARRAY_LAYOUT, values)), list(map(address, values))
    if torch and kinds == {torch.Tensor} and (on_host or call.is_led_by_tensor):
        with suppress(RuntimeError):  # A sparse tensor has no address.
            fields = attrgetter("dtype", "shape", "is_cpu" if on_host else "device")
            parts = [map(get, values) for get in (fields, torch.Tensor.stride, torch.Tensor.is_neg)]
            storages = map(torch.Tensor.untyped_storage, values)  # One may have been cut short.
            parts.append(map(torch.UntypedStorage.nbytes, storages))
            return list(zip(*parts, strict=True)), list(map(torch.Tensor.data_ptr, values))
    return [None] * len(values), [0] * len(values)
