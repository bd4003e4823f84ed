"""Dot products and weighted sums over several arrays at once, in explicit SIMD vectors.

A sum here has one order, whatever the dtypes and whatever else its loop computes. So a kernel can
fuse it with other work and keep its bits, where LLVM might vectorise each loop differently.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastopt_kernels.cpu.lanes import align_stack, call_llvm
from fastopt_kernels.formulas.storage import broadcast

WIDTH = 4


class Elements:
    """Emits loads and stores on a contiguous array, from the pointer to its first element."""

    def __init__(self, builder: Any, data: Any) -> None:
        self._builder, self._data = builder, data

    def at(self, index: Any) -> Any:
        return self._builder.gep(self._data, [index])

    def after(self, count: Any) -> Elements:
        return Elements(self._builder, self.at(count))

    def repeated(self, index: Any) -> Any:
        return broadcast(self._builder, self._builder.load(self.at(index)), WIDTH)

    def load(self, index: Any, width: int = WIDTH) -> Any:
        return self._builder.load(self._vector_at(index, width), align=1)

    def widened(self, index: Any, width: int) -> Any:
        return self._builder.fpext(self.load(index, width), doubles(width))

    def store(self, index: Any, vector: Any) -> None:
        """A wider vector is rounded."""
        place = self._vector_at(index, vector.type.count)
        self._builder.store(self._builder.fptrunc(vector, place.type.pointee), place, align=1)

    def _vector_at(self, index: Any, width: int) -> Any:
        vector = ir.VectorType(self._data.type.pointee, width)
        return self._builder.bitcast(self.at(index), vector.as_pointer())


class _StridedElements(Elements):
    """Loads one element at a time."""

    def __init__(self, builder: Any, array: Any) -> None:
        super().__init__(builder, array.data)
        (self._stride,) = cgutils.unpack_tuple(builder, array.strides)

    def load(self, index: Any, width: int = WIDTH) -> Any:
        builder, vector = self._builder, ir.VectorType(self._data.type.pointee, width)(None)
        for lane in range(width):
            offset = builder.mul(builder.add(index, index.type(lane)), self._stride)
            element = builder.load(cgutils.pointer_add(builder, self._data, offset), align=1)
            vector = builder.insert_element(vector, element, cgutils.int32_t(lane))
        return vector


def doubles(width: int) -> Any:
    return ir.VectorType(ir.DoubleType(), width)


class RunningSum:
    """Emits a float64 sum of products, with a partial sum in each lane."""

    def __init__(self, builder: Any, width: int = WIDTH) -> None:
        self._builder, self._width = builder, width
        self._lanes = cgutils.alloca_once_value(builder, doubles(width)(None))

    def add(self, first: Any, second: Any) -> None:
        builder = self._builder
        so_far = builder.load(self._lanes)
        builder.store(call_llvm("fmuladd", builder, first, second, so_far), self._lanes)

    def total(self) -> Any:
        builder = self._builder
        lanes = builder.load(self._lanes)
        each = [builder.extract_element(lanes, cgutils.int32_t(k)) for k in range(self._width)]
        return reduce(builder.fadd, each)


@intrinsic  # type: ignore[untyped-decorator]
def dots(_: Any, vectors: Any, rows: Any) -> Any:
    """In a kernel, a tuple of the first vector times each row, then the second, and so on.

    Both arguments are tuples of 1-D arrays. The first vector gives the length.
    """
    result = types.UniTuple(types.float64, len(vectors) * len(rows))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        size, left = _arrays(context, builder, vectors, values[0])
        _, right = _arrays(context, builder, rows, values[1])
        sums = {n: [RunningSum(builder, n) for _ in range(len(result))] for n in (WIDTH, 1)}

        def step(index: Any, width: int) -> None:
            loaded = ([array.widened(index, width) for array in side] for side in (left, right))
            for running, factors in zip(sums[width], product(*loaded), strict=True):
                running.add(*factors)

        _for_each(builder, size, step)
        totals = [builder.fadd(a.total(), b.total()) for a, b in zip(*sums.values(), strict=True)]
        return context.make_tuple(builder, result, totals)

    return result(vectors, rows), generate


@intrinsic  # type: ignore[untyped-decorator]
def weighted_sum(_: Any, weights: Any, rows: Any, out: Any) -> Any:
    """In a kernel, write Σ weight · row, formed in float64, to `out`, which may be a row.

    The weights and the rows are tuples. `out` must be contiguous, and gives the length.
    """
    if out.layout != "C":
        return None

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        _, sources = _arrays(context, builder, rows, values[1])
        target = context.make_array(out)(context, builder, values[2])

        def step(index: Any, width: int) -> None:
            total = doubles(width)(None)
            for weight, row in zip(cgutils.unpack_tuple(builder, values[0]), sources, strict=True):
                factors = broadcast(builder, weight, width), row.widened(index, width)
                total = call_llvm("fmuladd", builder, *factors, total)
            Elements(builder, target.data).store(index, total)

        _for_each(builder, target.nitems, step)

    return types.void(weights, rows, out), generate


def _arrays(context: Any, builder: Any, kinds: Any, values: Any) -> tuple[Any, list[Elements]]:
    """The size of a tuple's first array, and the elements of each."""
    arrays = [
        context.make_array(kind)(context, builder, value)
        for kind, value in zip(kinds, cgutils.unpack_tuple(builder, values), strict=True)
    ]
    return arrays[0].nitems, [
        Elements(builder, array.data) if kind.layout == "C" else _StridedElements(builder, array)
        for kind, array in zip(kinds, arrays, strict=True)
    ]


def _for_each(builder: Any, size: Any, step: Callable[[Any, int], None]) -> None:
    """Emit `step(index, width)` over whole vectors, and then over the elements that are left."""
    align_stack(builder)
    whole = builder.and_(size, size.type(-WIDTH))
    for start, stop, width in ((size.type(0), whole, WIDTH), (whole, size, 1)):
        with cgutils.for_range_slice(builder, start, stop, size.type(width)) as (index, _):
            step(index, width)
