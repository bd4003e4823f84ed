"""Loops that only move bytes, a cache line at a time, with ordinary loads and stores.

A slow limit would flatter every kernel. So the lines are moved by explicit vector instructions,
which need no vectoriser, and `fastest` races several arrangements. Only the innermost loop is
compiled for each number of arrays, and the threaded kernel calls it by its address.
"""

import functools
import itertools
import timeit
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cfunc, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from fastopt_bench.clocks import wait_for_idle_threads
from fastopt_bench.registry import Sweep
from fastopt_kernels.arrays import address
from fastopt_kernels.cpu.atomics import fetch_add
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.threads import parallel_for, parallel_for_backwards, thread_count

LINE = 64
_WORDS = LINE // 8
_WIDTHS = (1, 4, 8)
_RACED_FROM = 1 << 17  # Below this many bytes, the fewest loops on one thread win.
_HEATS, _HEAT_BYTES = 4, 200_000_000
_WORD = ir.IntType(64)

Integers = NDArray[np.int64]


class Mover:
    """A call that makes some sweeps, and returns a checksum of the words that it only read.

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
        self._arrays = arrays  # The kernel is given only their addresses.
        starts = np.array([address(array) for array in arrays], np.int64)
        lines = np.array([_lines(sweep, itemsize) for sweep in sweeps], np.int64)
        # A row for each sweep. A loop's address stands in the column of its first array.
        loops = np.zeros((len(sweeps), len(arrays)), np.int64)
        for row, sweep in zip(loops, sweeps, strict=True):
            roles = "r" * sweep.reads + "u" * sweep.updates + "w" * sweep.writes
            for first in range(0, len(roles), abreast):
                row[first] = _loop(roles[first : first + abreast]).address
        self._arguments = loops, lines, starts, threads

    def __call__(self) -> int:
        return int(_move(*self._arguments))


def fastest(sweeps: Sequence[Sweep], dtype: np.dtype[Any]) -> Mover:
    """The quickest arrangement of these sweeps on this machine."""
    arrays = allocate(sweeps, dtype.itemsize)
    size = sum(array.size for array in arrays)
    if size < _RACED_FROM:
        return Mover(sweeps, dtype.itemsize, arrays, _WIDTHS[-1], threads=1)
    widths = sorted({min(width, len(arrays)) for width in _WIDTHS})
    movers = [
        Mover(sweeps, dtype.itemsize, arrays, abreast, threads)
        for threads in sorted({1, thread_count(size, _RACED_FROM)})
        for abreast in widths
    ]
    # Calls come in a row, as in a turn: a lone one finds the helpers asleep, and its data in the
    # cache of another core.
    calls = min(1 + _HEAT_BYTES // size, 20)
    wait_for_idle_threads()
    heats = [
        [min(timeit.repeat(mover, number=1, repeat=calls)) for mover in movers]
        for _ in range(_HEATS)
    ]
    return movers[int(np.min(heats, axis=0).argmin())]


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


@kernel
def _move(loops: Integers, lines: Integers, starts: Integers, threads: int) -> int:
    checksum = np.zeros(1, np.int64)
    for i in range(len(loops)):
        if i % 2:  # As our kernels do, start with what the last pass left in the cache.
            parallel_for_backwards(threads, lines[i], _move_range, (loops[i], starts, checksum))
        else:
            parallel_for(threads, lines[i], _move_range, (loops[i], starts, checksum))
    return int(checksum[0])


@kernel
def _move_range(
    loops: Integers, starts: Integers, checksum: Integers, first: int, end: int
) -> None:
    total = 0
    for i in range(len(loops)):
        if loops[i]:
            total += _call(loops[i], starts.ctypes.data + i * starts.itemsize, first, end)
    fetch_add(checksum.ctypes.data, total)


@intrinsic  # type: ignore[untyped-decorator]
def _call(_: Any, loop: Any, starts: Any, first: Any, end: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        function = builder.inttoptr(arguments[0], ir.FunctionType(_WORD, [_WORD] * 3).as_pointer())
        return builder.call(function, arguments[1:])

    return types.int64(*[types.int64] * 4), generate


@functools.cache
def _loop(roles: str) -> Any:
    """A C function that walks arrays side by side, to read (r), update (u) or write (w) each.

    It takes the address of their addresses, and a range of lines. It adds the lines read to those
    updated and written, and returns a checksum that keeps every load alive.
    """

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        vector = ir.VectorType(_WORD, _WORDS)
        checksum = cgutils.alloca_once_value(builder, vector([0] * _WORDS))
        starts = builder.inttoptr(arguments[0], vector.as_pointer().as_pointer())
        arrays = [builder.load(builder.gep(starts, [_WORD(i)])) for i in range(len(roles))]
        with cgutils.for_range_slice(builder, *arguments[1:], _WORD(1)) as (line, _):
            total = vector([1] * _WORDS)
            for role, array in zip(roles, arrays, strict=True):
                place = builder.gep(array, [line])
                if role == "r":
                    total = builder.add(total, builder.load(place))
                elif role == "u":
                    builder.store(builder.add(builder.load(place), total), place)
                else:
                    builder.store(total, place)
            builder.store(builder.add(builder.load(checksum), total), checksum)
        sums = builder.load(checksum)
        words = [builder.extract_element(sums, _WORD(i)) for i in range(_WORDS)]
        return functools.reduce(builder.add, words)

    signature = types.int64(*[types.int64] * 3)
    move_lines = intrinsic(lambda _, starts, first, end: (signature, generate))
    return cfunc(signature)(lambda starts, first, end: move_lines(starts, first, end))
