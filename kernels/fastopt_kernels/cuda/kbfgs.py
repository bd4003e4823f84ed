"""The passes over a layer's matrices that K-BFGS makes between its matrix products.

Many threads may set a fault at once. They all write the same value, so the race is harmless.
"""

from __future__ import annotations

from math import isfinite
from typing import Any

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    blocks_for,
    device_function,
    float64_kernel,
    grid_size,
    kernel,
    launch,
    partner,
    streaming,
    thread_index,
)
from fastopt_kernels.formulas.kbfgs import flushed
from fastopt_kernels.interface.kbfgs import Blend

Cell = tuple[Any, Any]  # A row and a column. Unsigned, they need no test for being negative.

_LANE_ROWS = 16  # A lane is a thread's share of a column: so many rows, or more in a tall batch.
_MOST_LANES = 256

_flushed = device_function(flushed)


def column_means(rows: Array, means: Array, fault: Array) -> None:
    if not means.size:
        return
    lanes = min(-(-len(rows) // _LANE_ROWS), _MOST_LANES)
    partials = device_module().empty((lanes, means.size), np.float64)
    launch(_sum_lanes, blocks_for(partials.size, BLOCK), rows, partials)
    launch(_finish_means, blocks_for(means.size, BLOCK), partials, len(rows), means, fault)


def average_inputs(
    new: Array, old: Array, gram: Array, means: Array, c: Blend, fault: Array
) -> None:
    launch(_average_inputs, blocks_for(new.size), new, old, gram, means, c, fault)


def average_gradient(
    new: Array, old: Array, offset: int, gradient: Array, block: Array, c: Blend, fault: Array
) -> None:
    launch(_average_gradient, blocks_for(block.size), new, old, offset, gradient, block, c, fault)


def descend(block: Array, direction: Array, offset: int, lr: Any, fault: Array) -> None:
    launch(_descend, blocks_for(block.size), block, direction, offset, lr, fault)


@streaming
@float64_kernel
def _sum_lanes(rows: Array, partials: Array) -> None:
    """Neighbouring threads take neighbouring columns, so that their reads coalesce."""
    lanes, k = partials.shape
    for item in range(thread_index(), partials.size, grid_size()):
        lane, j = item // k, item % k
        total = 0.0
        for i in range(lane, rows.shape[0], lanes):
            total += np.float64(rows[i, j])
        partials[lane, j] = total


@float64_kernel
def _finish_means(partials: Array, count: int, means: Array, fault: Array) -> None:
    for j in range(thread_index(), means.size, grid_size()):
        total = 0.0
        for lane in range(partials.shape[0]):
            total += partials[lane, j]
        means[j] = total / count
        if not isfinite(total):
            fault[0] = 1


@streaming
@kernel
def _average_inputs(
    new: Array, old: Array, gram: Array, means: Array, c: Blend, fault: Array
) -> None:
    for item in range(thread_index(), new.size, 2 * grid_size()):
        one, other = _two_cells(new, item)
        gain, value = _input(gram, means, c, one)
        other_gain, other_value = _input(gram, means, c, other)
        first = c.keep * old[one] + gain * value
        second = c.keep * old[other] + other_gain * other_value
        _store(new, one, _flushed(c, first), fault)
        _store(new, other, _flushed(c, second), fault)


@device_function
def _input(gram: Array, means: Array, c: Blend, cell: Cell) -> tuple[Any, Any]:
    """A gain and a value. The last row and column, past the Gram matrix, belong to the bias."""
    if max(cell) < np.uint64(len(gram)):
        return c.gain, gram[cell]
    return c.extra_gain, gram.dtype.type(means[min(cell)])


@streaming
@kernel
def _average_gradient(
    new: Array, old: Array, offset: int, gradient: Array, block: Array, c: Blend, fault: Array
) -> None:
    new, old = new[:, offset:], old[:, offset:]
    for item in range(thread_index(), block.size, 2 * grid_size()):
        one, other = _two_cells(block, item)
        first = c.keep * old[one] + c.gain * gradient[one] + c.extra_gain * block[one]
        second = c.keep * old[other] + c.gain * gradient[other] + c.extra_gain * block[other]
        _store(new, one, _flushed(c, first), fault)
        _store(new, other, _flushed(c, second), fault)


@streaming
@kernel
def _descend(block: Array, direction: Array, offset: int, lr: float, fault: Array) -> None:
    direction = direction[:, offset:]
    for item in range(thread_index(), block.size, 2 * grid_size()):
        one, other = _two_cells(block, item)
        first, second = block[one] - lr * direction[one], block[other] - lr * direction[other]
        _store(block, one, first, fault)
        _store(block, other, second, fault)


@device_function
def _two_cells(matrix: Array, item: int) -> tuple[Cell, Cell]:
    """Those of an item and its `partner`."""
    one, other = np.uint64(item), np.uint64(partner(item, matrix.size))
    width = np.uint64(matrix.shape[1])
    return (one // width, one % width), (other // width, other % width)


@device_function
def _store(matrix: Array, cell: Cell, value: float, fault: Array) -> None:
    """The check follows the rounding, which may itself overflow."""
    rounded = matrix.dtype.type(value)
    matrix[cell] = rounded
    if not isfinite(rounded):
        fault[0] = 1
