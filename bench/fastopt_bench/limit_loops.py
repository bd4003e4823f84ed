"""Loops that only move bytes, a cache line at a time, with ordinary loads and stores.

A slow limit would flatter every kernel. So the lines are moved by explicit vector instructions,
which need no vectoriser, and `fastest` races several arrangements.
"""

import functools
import itertools
from collections.abc import Sequence
from timeit import timeit
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from fastopt_bench.clocks import wait_for_idle_threads
from fastopt_bench.registry import Sweep
from fastopt_kernels.arrays import address
from fastopt_kernels.cpu.atomics import fetch_add
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count

LINE = 64
_WORDS = LINE // 8
_MOST_ABREAST = 8
_RACED_FROM = 1 << 17  # Below this many bytes, the fewest serial calls win.
_HEATS = 5

Addresses = tuple[int, ...]
Pass = tuple[Addresses, Addresses, Addresses, int]
"""The arrays to read, to update and to write side by side, and their length in lines."""


class Mover:
    """A call that makes some sweeps.

    Args:
        sweeps: The passes to make.
        itemsize: The bytes in an element.
        arrays: From `allocate`. Each sweep takes them in order: to read, to update, to write.
        abreast: How many arrays are walked side by side. Prefetchers follow only so many.
        threads: How many threads share each pass.
    """

    def __init__(
        self,
        sweeps: Sequence[Sweep],
        itemsize: int,
        arrays: Sequence[NDArray[np.uint8]],
        abreast: int,
        threads: int,
    ) -> None:
        self._arrays = arrays  # The passes hold only their addresses.
        self._passes = [
            one for sweep in sweeps for one in _passes(sweep, itemsize, arrays, abreast)
        ]
        self._threads = threads

    def __call__(self) -> int:
        """Move the bytes, and return a checksum of those that were only read."""
        checksum = 0
        for one in self._passes:
            checksum += _move(self._threads, *one)
        return checksum


def fastest(sweeps: Sequence[Sweep], dtype: np.dtype[Any]) -> Mover:
    """The quickest arrangement of these sweeps on this machine."""
    arrays = allocate(sweeps, dtype.itemsize)
    size = sum(array.size for array in arrays)
    if size < _RACED_FROM:
        abreast = _MOST_ABREAST if len(arrays) <= _MOST_ABREAST else 1
        return Mover(sweeps, dtype.itemsize, arrays, abreast, 1)
    widths = {min(width, len(arrays)) for width in (1, 4, _MOST_ABREAST)}
    thread_counts = {1, thread_count(size, _RACED_FROM)}
    movers = [
        Mover(sweeps, dtype.itemsize, arrays, abreast, threads)
        for threads, abreast in itertools.product(sorted(thread_counts), sorted(widths))
    ]
    wait_for_idle_threads()
    heats = np.array([[timeit(mover, number=1) for mover in movers] for _ in range(_HEATS)])
    return movers[int(heats.min(axis=0).argmin())]


def allocate(sweeps: Sequence[Sweep], itemsize: int) -> list[NDArray[np.uint8]]:
    """Aligned arrays enough for every sweep, end to end, and filled so that they have pages."""
    sizes = [
        LINE * max(_lines(sweep, itemsize) for sweep in sweeps if position < sweep.arrays)
        for position in range(max(sweep.arrays for sweep in sweeps))
    ]
    padded = np.ones(sum(sizes) + LINE, np.uint8)
    aligned = padded[-address(padded) % LINE :]
    return np.split(aligned, list(itertools.accumulate(sizes)))[:-1]


def _lines(sweep: Sweep, itemsize: int) -> int:
    return -(-sweep.n * itemsize // LINE)


def _passes(
    sweep: Sweep, itemsize: int, arrays: Sequence[NDArray[np.uint8]], abreast: int
) -> list[Pass]:
    roles = "r" * sweep.reads + "u" * sweep.updates + "w" * sweep.writes
    streams, lines = list(zip(roles, map(address, arrays), strict=False)), _lines(sweep, itemsize)
    if abreast > 1:
        return [_pass(streams[i : i + abreast], lines) for i in range(0, len(streams), abreast)]
    # The arrays of one role lie end to end, so a single call can walk as much as they all hold.
    return [
        _pass([streams[roles.index(role)]], lines * roles.count(role))
        for role in dict.fromkeys(roles)
    ]


def _pass(streams: Sequence[tuple[str, int]], lines: int) -> Pass:
    reads, updates, writes = (
        tuple(start for role, start in streams if role == wanted) for wanted in "ruw"
    )
    return reads, updates, writes, lines


@intrinsic  # type: ignore[untyped-decorator]
def _move_lines(_: Any, reads: Any, updates: Any, writes: Any, first: Any, end: Any) -> Any:
    """Add the lines read to those updated and written. The checksum keeps every load alive."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        vector = ir.VectorType(word, _WORDS)
        checksum = cgutils.alloca_once_value(builder, vector([0] * _WORDS))
        to_read, to_update, to_write = (
            [
                builder.inttoptr(start, vector.as_pointer())
                for start in cgutils.unpack_tuple(builder, starts)
            ]
            for starts in arguments[:3]
        )
        with cgutils.for_range_slice(builder, arguments[3], arguments[4], word(1)) as (line, _):
            total = vector([1] * _WORDS)
            for array in to_read:
                total = builder.add(total, builder.load(builder.gep(array, [line])))
            for array in to_update:
                place = builder.gep(array, [line])
                builder.store(builder.add(builder.load(place), total), place)
            for array in to_write:
                builder.store(total, builder.gep(array, [line]))
            builder.store(builder.add(builder.load(checksum), total), checksum)
        sums = builder.load(checksum)
        words = [builder.extract_element(sums, word(i)) for i in range(_WORDS)]
        return functools.reduce(builder.add, words)

    return types.int64(reads, updates, writes, types.int64, types.int64), generate


@kernel
def _move(threads: int, reads: Addresses, updates: Addresses, writes: Addresses, lines: int) -> int:
    checksum = np.zeros(1, np.int64)
    parallel_for(threads, lines, _move_range, (reads, updates, writes, checksum))
    return int(checksum[0])


@kernel
def _move_range(
    reads: Addresses, updates: Addresses, writes: Addresses, checksum: Any, first: int, end: int
) -> None:
    fetch_add(checksum.ctypes.data, _move_lines(reads, updates, writes, first, end))
