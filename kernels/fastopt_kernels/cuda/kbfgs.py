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
    thread_index,
)
from fastopt_kernels.formulas.kbfgs import flushed
from fastopt_kernels.interface.kbfgs import Blend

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


@kernel
def _average_inputs(
    new: Array, old: Array, gram: Array, means: Array, c: Blend, fault: Array
) -> None:
    n, k = new.shape[0], gram.shape[0]
    for item in range(thread_index(), new.size, grid_size()):
        i, j = item // n, item % n
        if i < k and j < k:
            term = c.gain * gram[i, j]
        else:
            term = c.extra_gain * new.dtype.type(means[min(i, j)])
        _store(new, i, j, _flushed(c, c.keep * old[i, j] + term), fault)


@kernel
def _average_gradient(
    new: Array, old: Array, offset: int, gradient: Array, block: Array, c: Blend, fault: Array
) -> None:
    k = block.shape[1]
    for item in range(thread_index(), block.size, grid_size()):
        i, j = item // k, item % k
        average = c.keep * old[i, offset + j] + c.gain * gradient[i, j] + c.extra_gain * block[i, j]
        _store(new, i, offset + j, _flushed(c, average), fault)


@kernel
def _descend(block: Array, direction: Array, offset: int, lr: float, fault: Array) -> None:
    k = block.shape[1]
    for item in range(thread_index(), block.size, grid_size()):
        i, j = item // k, item % k
        _store(block, i, j, block[i, j] - lr * direction[i, offset + j], fault)


@device_function
def _store(matrix: Array, i: int, j: int, value: float, fault: Array) -> None:
    """The check follows the rounding, which may itself overflow."""
    rounded = matrix.dtype.type(value)
    matrix[i, j] = rounded
    if not isfinite(rounded):
        fault[0] = 1
