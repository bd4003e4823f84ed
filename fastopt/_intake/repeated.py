"""Inputs that come anew at every call, as gradients do, but that nearly always lie as before.

Reading one in full, through `Call`, takes longer than stepping a small tensor.
"""

from __future__ import annotations

import operator
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import repeat
from operator import attrgetter, is_
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from fastopt._intake.call import Call, lies_like
from fastopt._intake.overlap import Footprint
from fastopt._intake.tensor_layouts import TensorLayouts
from fastopt_kernels.arrays import Array, address, addresses_of, is_device_array
from fastopt_kernels.dtypes import DType, arithmetic_dtype
from fastopt_kernels.table import Column, Integers

_LAYOUT = attrgetter("dtype", "shape", "strides")
_CALLS_REMEMBERED = 4  # A memory pool hands a loop the same few sets of addresses in turn.


def pick(values: list[Any], indices: list[int]) -> list[Any]:
    """The values at some indices, which must be in rising order. If that is all, it is no copy."""
    return values if len(indices) == len(values) else [values[i] for i in indices]


class InputGroup(NamedTuple):
    """Inputs of one dtype."""

    positions: list[int]  # Of their written arrays.
    arrays: Column
    dense: bool  # Whether the dense kernel can take them.


class _Located(NamedTuple):
    """How and where some inputs lie. An input of an unfamiliar kind has 0 and None."""

    positions: list[int]
    starts: list[int]  # Before the layouts, since they differ more often and compare faster.
    layouts: list[object]


class _Cleared(NamedTuple):
    """A call's inputs, all fit and of one dtype. Nothing here keeps them alive."""

    located: _Located
    dtype: DType
    addresses: Integers
    cupy_arrays: list[weakref.ref[Array]]
    cupy_shapes: list[object]

    def are_the_same_cupy_arrays(self, positions: list[int], values: Sequence[Any]) -> bool:
        """Of a CuPy array only the shape can be set, so the rest need not be asked for."""
        return (
            bool(self.cupy_arrays)
            and positions == self.located.positions
            and all(map(is_, map(operator.call, self.cupy_arrays), values))
            and [value.shape for value in values] == self.cupy_shapes
        )


class _ReadOnDemand(dict[int, Array]):
    """Inputs by their index, each read in full when it is first asked for."""

    def __init__(self, read: Callable[[int], Array]) -> None:
        self._read = read

    def __missing__(self, index: int) -> Array:
        return self.setdefault(index, self._read(index))


class RepeatedInputs:
    """Takes in one input, or None, for each of some written arrays, call after call.

    An input is *fit* if it is laid out like one that an earlier call read without a copy. Only its
    address is then needed, and that is tested for overlap and alignment in bulk. If the addresses
    are a recent call's too, nothing is left to test.

    Args:
        names: What to call each input in errors.
        likes: The written arrays, which share a dtype.
        footprint: The memory that the inputs must stay clear of.
        dense: Whether the dense kernel can step `likes`. Small inputs are then worth a copy.
    """

    def __init__(
        self, names: list[str], likes: Column, footprint: Footprint, *, dense: bool
    ) -> None:
        self._names, self._likes, self._footprint, self._dense = names, likes, footprint, dense
        self._all = list(range(len(names)))
        self._fit_layouts: list[object] = [None] * len(names)
        self._dense_dtypes: list[DType | None] = [None] * len(names)  # As last read in full.
        self._tensor_layouts = TensorLayouts()
        self._cleared: deque[_Cleared] = deque(maxlen=_CALLS_REMEMBERED)

    def read(self, call: Call, values: list[Any], *, conform: bool) -> list[InputGroup]:
        """Take in the inputs that are not None, and refuse overlaps.

        With `conform`, every input that the dense kernel could not take is copied. That kernel
        needs the written array's layout, and a 16-bit dtype or else the arithmetic's.
        """
        kinds, positions = set(map(type, values)), self._all
        if NoneType in kinds:
            kinds.remove(NoneType)
            positions = [i for i, value in enumerate(values) if value is not None]
            values = pick(values, positions)
        if not values:
            return []
        likes = self._likes.take(positions)
        if not self._dense:
            read = partial(call.read, any_layout=not conform, narrow=True)
            checked = list(map(read, pick(self._names, positions), values, likes))
            call.refuse_inputs_in(self._footprint)
            return _strided_groups(positions, checked)

        def read_in_full(i: int) -> Array:
            name, any_layout = self._names[positions[i]], not conform and call.would_tile(likes[i])
            return call.read(name, values[i], likes[i], any_layout=any_layout, narrow=True)

        arrays, recent = _ReadOnDemand(read_in_full), self._cleared
        same = next((c for c in recent if c.are_the_same_cupy_arrays(positions, values)), None)
        if same is None:
            located = _Located(positions, *self._locate(call, values, kinds))
            if (same := next((c for c in recent if c.located == located), None)) is None:
                return self._check(call, values, located, likes, arrays)
        column = Column(arrays.__getitem__, same.dtype, likes.sizes, same.addresses)
        return [InputGroup(positions, column, dense=True)]

    def _locate(
        self, call: Call, values: list[Any], kinds: set[type]
    ) -> tuple[list[int], list[object]]:
        """Each value's address and layout, if all are of one familiar kind."""
        on_host, torch = call.device is None, sys.modules.get("torch")
        if on_host and kinds == {np.ndarray}:
            return addresses_of(values), list(map(_LAYOUT, values))
        # Another library's device array is always read in full, which joins its stream to ours.
        if len(kinds) == 1 and is_device_array(values[0]) and not call.is_led_by_tensor:
            pointers = [value.data for value in values]
            if {pointer.device_id for pointer in pointers} == {call.device}:
                return [pointer.ptr for pointer in pointers], list(map(_LAYOUT, values))
        if torch and kinds == {torch.Tensor} and (on_host or call.is_led_by_tensor):
            with suppress(RuntimeError):  # A sparse tensor has no address.
                storages = map(torch.Tensor.untyped_storage, values)  # One may have been cut short.
                sizes = list(map(torch.UntypedStorage.nbytes, storages))
                layouts = self._tensor_layouts.of(values, sizes)
                return list(map(torch.Tensor.data_ptr, values)), layouts
        return [0] * len(values), [None] * len(values)

    def _check(
        self, call: Call, values: list[Any], located: _Located, likes: Column, arrays: _ReadOnDemand
    ) -> list[InputGroup]:
        """Read in full the inputs that are not fit, and test where the others lie."""
        positions, starts, layouts = located
        addresses = np.array(starts, np.int64)
        if layouts != pick(self._fit_layouts, positions) or not all(starts):
            for i, position in enumerate(positions):
                if layouts[i] != self._fit_layouts[position] or not starts[i]:
                    addresses[i] = start = address(arrays[i])
                    suits = suits_dense_kernel(arrays[i], likes[i])
                    is_fit = suits and start == starts[i]  # A copy lies elsewhere.
                    self._dense_dtypes[position] = arrays[i].dtype if suits else None
                    self._fit_layouts[position] = layouts[i] if is_fit else None

        groups = []
        for dtype, some in _indices_of_each(pick(self._dense_dtypes, positions)):
            if dtype is None:
                groups += _strided_groups(pick(positions, some), [arrays[i] for i in some])
            else:
                column = Column(arrays.__getitem__, dtype, likes.sizes, addresses).take(some)
                self._read_doubtful(call, column)
                groups.append(InputGroup(pick(positions, some), column, dense=True))
        call.refuse_inputs_in(self._footprint)
        if not arrays and len(groups) == 1:
            in_cupy = values if call.device is not None and not call.is_led_by_tensor else ()
            references, shapes = list(map(weakref.ref, in_cupy)), [v.shape for v in in_cupy]
            dtype = groups[0].arrays.dtype
            self._cleared.appendleft(_Cleared(located, dtype, addresses, references, shapes))
        return groups

    def _read_doubtful(self, call: Call, inputs: Column) -> None:
        """Read in full those that may overlap or are misaligned, so that they can be refused."""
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


def _strided_groups(positions: list[int], arrays: list[Array]) -> list[InputGroup]:
    return [
        InputGroup(pick(positions, some), Column.of(pick(arrays, some)), dense=False)
        for _, some in _indices_of_each([array.dtype for array in arrays])
    ]


def _indices_of_each(dtypes: list[DType | None]) -> list[tuple[DType | None, list[int]]]:
    # `==` would not do, since NumPy takes None for float64.
    if all(map(is_, dtypes, repeat(dtypes[0]))):  # The usual case, and quicker than hashing.
        return [(dtypes[0], list(range(len(dtypes))))]
    indices: dict[DType | None, list[int]] = {}
    for index, dtype in enumerate(dtypes):
        indices.setdefault(dtype, []).append(index)
    return list(indices.items())
