"""Quick intake for the two places where the full checks would cost more than the arithmetic.

Neither refuses anything. Whatever they cannot vouch for goes through `Call`.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from operator import attrgetter, is_, sub
from typing import Any, NamedTuple

import numpy as np

from fastopt._intake.call import FLOATS, Call, lies_like
from fastopt._intake.overlap import Footprint
from fastopt._intake.tensor_layouts import TensorLayouts
from fastopt_kernels.arrays import Array, address, addresses_of, device_module, is_device_array
from fastopt_kernels.dtypes import BFLOAT16, DType, arithmetic_dtype
from fastopt_kernels.table import Column, Integers

_PLAIN = 0x1 | 0x400  # NumPy's flags for C order and writability.
_OWNS_DATA = 0x4
_ARRAY_LAYOUT = attrgetter("dtype", "shape", "strides")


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
    if ml_dtypes and are_plain(first, others, [np.dtype(ml_dtypes.bfloat16)]):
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


def pick(values: Sequence[Any], indices: list[int]) -> list[Any]:
    """The values at some indices, which must be in rising order."""
    return list(values) if len(indices) == len(values) else [values[i] for i in indices]


class InputGroup(NamedTuple):
    """Inputs of one dtype."""

    positions: list[int]  # Among those that were read together.
    arrays: Column
    dense: bool  # Whether the dense kernel can take them.


class _Cleared(NamedTuple):
    """Inputs of one dtype that needed no reading in full. Any that lie just as they did need none.

    Nothing here keeps them alive.
    """

    indices: list[int]
    layouts: list[object]
    starts: list[int]
    dtype: DType
    addresses: Integers
    cupy_arrays: list[weakref.ref[Array]]
    shapes: list[object]  # Of those.

    def are_the_same_cupy_arrays(self, values: Sequence[Any]) -> bool:
        """Of a CuPy array only the shape can be set, so the rest need not be asked for."""
        return (
            bool(self.cupy_arrays)
            and all(map(is_, map(operator.call, self.cupy_arrays), values))
            and [value.shape for value in values] == self.shapes
        )


class RepeatedInputs:
    """Takes in one input for each of many written arrays, call after call.

    An input is *fit* if it is laid out like one that an earlier call read without a copy. Only its
    address is then needed, and that is tested for overlap and alignment in bulk.

    Args:
        names: What to call each input in errors.
        footprint: The memory that the inputs must stay clear of.
    """

    def __init__(self, names: Sequence[str], footprint: Footprint) -> None:
        self._names = names
        self._footprint = footprint
        self._fit_layouts: list[object] = [None] * len(names)
        self._dense_dtypes: list[DType | None] = [None] * len(names)  # As last read in full.
        self._cleared: dict[int, _Cleared] = {}  # The latest, by the first of their indices.
        self._tensor_layouts: dict[int, TensorLayouts] = defaultdict(TensorLayouts)  # Likewise.

    def read(
        self,
        call: Call,
        values: Sequence[Any],
        indices: list[int],
        likes: Column,
        *,
        dense: bool,
        conform: bool,
    ) -> list[InputGroup]:
        """Take in the inputs with these indices, and refuse overlaps.

        Args:
            call: The open call.
            values: The inputs.
            indices: Their positions in `names`.
            likes: The written array for each. They share a dtype.
            dense: Whether a dense kernel will serve, for which small inputs are worth a copy.
            conform: Copy every input that the dense kernel could not take. That one needs the
                written array's layout, and a 16-bit dtype or else the arithmetic's.
        """
        if not dense:
            read = partial(call.read, any_layout=not conform, narrow=True)
            checked = list(map(read, pick(self._names, indices), values, likes))
            call.refuse_inputs_in(self._footprint)
            return _strided_groups(dict(enumerate(checked)))

        arrays: dict[int, Array] = {}

        def array_at(i: int) -> Array:
            if i not in arrays:
                name, like = self._names[indices[i]], likes[i]
                any_layout = not conform and call.would_tile(like)
                arrays[i] = call.read(name, values[i], like, any_layout=any_layout, narrow=True)
            return arrays[i]

        def as_before(last: _Cleared) -> list[InputGroup]:
            column = Column(array_at, last.dtype, likes.sizes, last.addresses)
            return [InputGroup(list(range(len(values))), column, dense=True)]

        last = self._cleared.get(indices[0])
        last = last if last and last.indices == indices else None
        if last and last.are_the_same_cupy_arrays(values):
            return as_before(last)
        layouts, starts = _locate(call, values, self._tensor_layouts[indices[0]])
        if last and starts == last.starts and layouts == last.layouts:
            return as_before(last)
        if layouts != pick(self._fit_layouts, indices) or not all(starts):
            for i, index in enumerate(indices):
                if layouts[i] != self._fit_layouts[index] or not starts[i]:
                    given, starts[i] = starts[i], address(array_at(i))
                    suits = suits_dense_kernel(arrays[i], likes[i])
                    self._dense_dtypes[index] = arrays[i].dtype if suits else None
                    self._fit_layouts[index] = layouts[i] if suits and starts[i] == given else None

        groups, addresses = [], np.array(starts, np.int64)
        for dtype, positions in _positions_of_each(pick(self._dense_dtypes, indices)):
            if dtype is None:
                groups += _strided_groups({i: arrays[i] for i in positions})
            else:
                column = Column(array_at, dtype, likes.sizes, addresses).take(positions)
                self._read_doubtful(call, column)
                groups.append(InputGroup(positions, column, dense=True))
        call.refuse_inputs_in(self._footprint)
        if not arrays and len(groups) == 1:
            in_cupy = values if call.device is not None and not call.is_led_by_tensor else ()
            references, shapes = list(map(weakref.ref, in_cupy)), [v.shape for v in in_cupy]
            dtype = groups[0].arrays.dtype
            self._cleared[indices[0]] = _Cleared(
                indices, layouts, starts, dtype, addresses, references, shapes
            )
        return groups

    def _read_doubtful(self, call: Call, inputs: Column) -> None:
        """Read in full those that may overlap, or that need a copy since they are misaligned."""
        addresses, width = inputs.addresses, inputs.dtype.itemsize
        doubtful = self._footprint.may_overlap(addresses, addresses + inputs.sizes * width)
        if call.device is not None:  # Only there must elements be aligned.
            doubtful |= addresses % width != 0
        for i in doubtful.nonzero()[0].tolist():
            addresses[i] = address(inputs[i])


def suits_dense_kernel(array: Array, like: Array) -> bool:
    """Whether a dense step can read an array, as it is, beside a written one."""
    readable = array.itemsize == 2 or array.dtype == arithmetic_dtype(like.dtype)
    return readable and lies_like(array, like)


def _strided_groups(arrays: dict[int, Array]) -> list[InputGroup]:
    positions, listed = list(arrays), list(arrays.values())
    return [
        InputGroup(pick(positions, some), Column.of(pick(listed, some)), dense=False)
        for _, some in _positions_of_each([array.dtype for array in listed])
    ]


def _positions_of_each(dtypes: list[DType | None]) -> list[tuple[DType | None, list[int]]]:
    # `==` would not do, since NumPy takes None for float64.
    if all(map(is_, dtypes, repeat(dtypes[0]))):  # The usual case, and quicker than hashing.
        return [(dtypes[0], list(range(len(dtypes))))]
    positions: dict[DType | None, list[int]] = {}
    for position, dtype in enumerate(dtypes):
        positions.setdefault(dtype, []).append(position)
    return list(positions.items())


def _locate(
    call: Call, values: Sequence[Any], tensor_layouts: TensorLayouts
) -> tuple[list[object], list[int]]:
    """Each value's layout and address, or None and 0 unless all are of one familiar kind."""
    kinds = set(map(type, values))
    on_host, torch = call.device is None, sys.modules.get("torch")
    if kinds == {np.ndarray}:
        return list(map(_ARRAY_LAYOUT, values)), addresses_of(values)
    # Another library's device array is always read in full, which joins its stream to ours.
    if len(kinds) == 1 and is_device_array(values[0]) and not call.is_led_by_tensor:
        pointers = [value.data for value in values]
        if {pointer.device_id for pointer in pointers} == {call.device}:
            return [(v.dtype, v.shape, v.strides) for v in values], [p.ptr for p in pointers]
    if torch and kinds == {torch.Tensor} and (on_host or call.is_led_by_tensor):
        with suppress(RuntimeError):  # A sparse tensor has no address.
            storages = map(torch.Tensor.untyped_storage, values)  # One may have been cut short.
            layouts = tensor_layouts.of(values, list(map(torch.UntypedStorage.nbytes, storages)))
            return layouts, list(map(torch.Tensor.data_ptr, values))
    return [None] * len(values), [0] * len(values)
