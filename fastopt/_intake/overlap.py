"""Refusal of outputs that share memory with each other, with themselves or with an input."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import cached_property, lru_cache
from itertools import accumulate
from operator import itemgetter
from types import SimpleNamespace

import numpy as np

from fastopt_kernels.arrays import Array, address


class Footprint:
    """The memory of some named arrays that will be written. Making one proves them disjoint.

    Byte ranges settle nearly every case. Arrays whose ranges collide form a `_Region`.
    """

    def __init__(self, written: Iterable[tuple[str, Array]]) -> None:
        spans = [(*_byte_range(array), name, array) for name, array in written if array.size]
        self._starts: list[int] = []
        self._ends: list[int] = []
        self._regions: list[_Region] = []
        for start, end, name, array in sorted(spans, key=itemgetter(0)):
            if self._ends and start < self._ends[-1]:
                self._ends[-1] = max(self._ends[-1], end)
                self._regions[-1].members.append((name, array))
            else:
                self._starts.append(start)
                self._ends.append(end)
                self._regions.append(_Region(start, [(name, array)]))
        for region in self._regions:
            if len(region.members) > 1:
                region.refuse_overlaps_within()

    def refuse_overlaps(self, inputs: Iterable[tuple[str, Array]]) -> None:
        """Raise if one of some named inputs shares memory with any of the written arrays."""
        clear_base = None  # Views of one array, such as its columns, are cleared with it.
        for name, array in inputs:
            base = array.base if type(array) is np.ndarray else None
            if type(base) is np.ndarray and (base is clear_base or not self._regions_at(base)):
                clear_base = base
                continue
            for region in self._regions_at(array):
                region.refuse_overlap(name, array)

    def may_overlap(self, starts: Array, ends: Array) -> Array:
        """Which of many byte ranges collide with a written array's."""
        written_starts, written_ends = self._bounds
        return written_ends[written_starts.searchsorted(ends)] > starts

    def _regions_at(self, array: Array) -> list[_Region]:
        start, end = _byte_range(array)
        return self._regions[bisect_right(self._ends, start) : bisect_left(self._starts, end)]

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        return np.array(self._starts, np.int64), np.array([0, *self._ends], np.int64)


class _Region:
    """Arrays that interleave in one buffer, as the columns of a matrix do.

    Modulo the length of a row, their byte ranges are apart again. Only where those collide too is
    NumPy asked for the exact answer, which for every pair would take quadratic time.
    """

    def __init__(self, start: int, members: list[tuple[str, Array]]) -> None:
        self._start = start
        self.members = members

    def refuse_overlaps_within(self) -> None:
        for position, (start, _, name, array) in enumerate(self._folded[0]):
            self._refuse_among_first(position, start, name, array)

    def refuse_overlap(self, name: str, array: Array) -> None:
        start, end = self._fold(array)
        count = bisect_left(self._folded[0], end, key=itemgetter(0))
        self._refuse_among_first(count, start, name, array)

    @cached_property
    def _pitch(self) -> int:
        """The first member's least stride that leaves a gap. Any would be right, if slower."""
        array = self.members[0][1]
        extent: int = array.itemsize
        for stride, length in sorted(zip(map(abs, array.strides), array.shape, strict=True)):
            if length > 1 and stride > extent:
                return int(stride)
            extent += stride * (length - 1)
        return extent

    @cached_property
    def _folded(self) -> tuple[list[tuple[int, int, str, Array]], list[int]]:
        """The members by where they start in a row, and the furthest end of each prefix."""
        spans = [(*self._fold(array), name, array) for name, array in self.members]
        spans.sort(key=itemgetter(0))
        return spans, list(accumulate((span[1] for span in spans), max))

    def _fold(self, array: Array) -> tuple[int, int]:
        start = (_byte_range(array)[0] - self._start) % self._pitch
        axes = zip(map(abs, array.strides), array.shape, strict=True)
        width = sum(stride * (n - 1) for stride, n in axes if stride % self._pitch) + array.itemsize
        return (start, start + width) if start + width <= self._pitch else (0, self._pitch)

    def _refuse_among_first(self, count: int, start: int, name: str, array: Array) -> None:
        spans, furthest_ends = self._folded
        while count and furthest_ends[count - 1] > start:
            count -= 1
            _, end, other_name, other = spans[count]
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
    backwards, forwards = _reach(array.shape, array.strides)
    return start + backwards, start + forwards + array.itemsize


@lru_cache(maxsize=256)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, int]:
    """The lowest and the highest element's offset from the first."""
    reaches = [stride * (n - 1) for stride, n in zip(strides, shape, strict=True)]
    return sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)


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
