"""Refusal of outputs that share memory with each other, with themselves or with an input."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from functools import cached_property
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from fastopt_kernels.arrays import Array, address


class Footprint:
    """The memory of some named arrays that will be written. Making one proves them disjoint.

    Byte ranges settle nearly every case. Only where two collide, as interleaved views of one
    buffer do, is NumPy asked for the exact answer.
    """

    def __init__(self, written: Iterable[tuple[str, Array]]) -> None:
        self._spans = sorted(
            ((*_byte_range(array), name, array) for name, array in written if array.size),
            key=lambda span: span[0],
        )
        self._starts = [span[0] for span in self._spans]
        self._furthest_ends = list(accumulate((span[1] for span in self._spans), max))
        for position, (start, _, name, array) in enumerate(self._spans):
            self._refuse_among_first(position, start, name, array)

    def refuse_overlap(self, name: str, array: Array) -> None:
        """Raise if an input shares memory with any of the written arrays."""
        start, end = _byte_range(array)
        self._refuse_among_first(bisect_left(self._starts, end), start, name, array)

    def may_overlap(self, starts: Array, ends: Array) -> Array:
        """Which of many byte ranges collide with a written array's."""
        written_starts, furthest_ends = self._bounds
        return furthest_ends[written_starts.searchsorted(ends)] > starts

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        return np.array(self._starts, np.int64), np.array([0, *self._furthest_ends], np.int64)

    def _refuse_among_first(self, count: int, start: int, name: str, array: Array) -> None:
        while count and self._furthest_ends[count - 1] > start:
            count -= 1
            _, end, other_name, other = self._spans[count]
            if end > start and np.shares_memory(_outline(array), _outline(other)):
                raise ValueError(
                    f"{name} overlaps {other_name}, which is written; they need separate memory"
                )


def overlaps_itself(array: Array) -> bool:
    """Whether two indices may reach one element, as in a broadcast or sliding-window view."""
    extent = array.itemsize
    for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
        if length > 1 and stride < extent:
            return bool(array.size)
        extent += stride * (length - 1)
    return False


def _byte_range(array: Array) -> tuple[int, int]:
    start = address(array)
    if array.flags.c_contiguous:
        return start, start + array.nbytes
    reaches = [stride * (n - 1) for stride, n in zip(array.strides, array.shape, strict=True)]
    backwards = sum(reach for reach in reaches if reach < 0)
    return start + backwards, start + sum(reaches) - backwards + array.itemsize


def _outline(array: Array) -> Array:
    """A NumPy array with the same addresses, never read, so that device arrays can be compared."""
    if isinstance(array, np.ndarray):
        return array
    interface = {
        "version": 3,
        "data": (address(array), True),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": array.dtype.str,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
