"""The passes over a layer's matrices that K-BFGS makes between its matrix products.

Threads take whole rows, or whole bands of rows for a mean, so their number changes no result.
"""

from __future__ import annotations

from math import isfinite
from typing import Any

import numpy as np
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array, ieee_silently
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.formulas.kbfgs import flushed
from fastopt_kernels.interface.kbfgs import Blend

_THREADED_FROM = 1 << 18
_BAND = 128  # The rows that a thread sums at once.


register_jitable(flushed)


def column_means(rows: Array, means: Array, fault: Array) -> None:
    sums = np.empty((-(-len(rows) // _BAND), means.size))
    _column_means(rows, sums, means, fault, thread_count(rows.size, _THREADED_FROM))


@kernel
def _column_means(rows: Array, sums: Array, means: Array, fault: Array, threads: int) -> None:
    parallel_for(threads, len(sums), _sum_bands, (rows, sums))
    _sum_rows(sums, means)
    for j in range(means.size):
        means[j] /= len(rows)
    _check(means, fault)


@kernel
def _sum_bands(rows: Array, sums: Array, first: int, end: int) -> None:
    for band in range(first, end):
        _sum_rows(rows[band * _BAND : (band + 1) * _BAND], sums[band])


@kernel
def _sum_rows(rows: Array, sums: Array) -> None:
    for j in range(sums.size):
        sums[j] = 0
    in_fours = len(rows) // 4 * 4
    for i in range(0, in_fours, 4):  # Which rewrites the sums a quarter as often.
        for j in range(sums.size):
            sums[j] = sums[j] + rows[i, j] + rows[i + 1, j] + rows[i + 2, j] + rows[i + 3, j]
    for i in range(in_fours, len(rows)):
        for j in range(sums.size):
            sums[j] += rows[i, j]


@ieee_silently
def average_inputs(
    new: Array, old: Array, gram: Array, means: Array, c: Blend, fault: Array
) -> None:
    threads = thread_count(new.size, _THREADED_FROM)
    _average_inputs(new, old, gram, means.astype(new.dtype), c, fault, threads)


@kernel
def _average_inputs(
    new: Array, old: Array, gram: Array, border: Array, c: Blend, fault: Array, threads: int
) -> None:
    parallel_for(threads, len(new), _average_input_rows, (new, old, gram, border, c, fault))


@kernel
def _average_input_rows(
    new: Array, old: Array, gram: Array, border: Array, c: Blend, fault: Array, first: int, end: int
) -> None:
    n, k = len(new), len(gram)
    for i in range(first, end):
        new_row, old_row = new[i], old[i]
        terms, gain = (gram[i], c.gain) if i < k else (border, c.extra_gain)
        for j in range(k):
            new_row[j] = flushed(c, c.keep * old_row[j] + gain * terms[j])
        if k < n:
            new_row[k] = flushed(c, c.keep * old_row[k] + c.extra_gain * border[i])
        _check(new_row, fault)


def average_gradient(
    new: Array, old: Array, offset: int, gradient: Array, block: Array, c: Blend, fault: Array
) -> None:
    threads = thread_count(block.size, _THREADED_FROM)
    _average_gradient(new, old, offset, gradient, block, c, fault, threads)


@kernel
def _average_gradient(
    new: Array,
    old: Array,
    offset: int,
    grad: Array,
    block: Array,
    c: Blend,
    fault: Array,
    threads: int,
) -> None:
    arguments = (new, old, offset, grad, block, c, fault)
    parallel_for(threads, len(block), _average_gradient_rows, arguments)


@kernel
def _average_gradient_rows(
    new: Array,
    old: Array,
    offset: int,
    gradient: Array,
    block: Array,
    c: Blend,
    fault: Array,
    first: int,
    end: int,
) -> None:
    stop = offset + block.shape[1]
    for i in range(first, end):
        new_row, old_row, g, w = new[i, offset:stop], old[i, offset:stop], gradient[i], block[i]
        for j in range(w.size):
            new_row[j] = flushed(c, c.keep * old_row[j] + c.gain * g[j] + c.extra_gain * w[j])
        _check(new_row, fault)


def descend(block: Array, direction: Array, offset: int, lr: Any, fault: Array) -> None:
    _descend(block, direction, offset, lr, fault, thread_count(block.size, _THREADED_FROM))


@kernel
def _descend(
    block: Array, direction: Array, offset: int, lr: float, fault: Array, threads: int
) -> None:
    parallel_for(threads, len(block), _descend_rows, (block, direction, offset, lr, fault))


@kernel
def _descend_rows(
    block: Array, direction: Array, offset: int, lr: float, fault: Array, first: int, end: int
) -> None:
    for i in range(first, end):
        w, d = block[i], direction[i, offset:]
        for j in range(w.size):
            w[j] -= lr * d[j]
        _check(w, fault)


@kernel
def _check(row: Array, fault: Array) -> None:
    """Read a row back while it is in the first-level cache, as it was rounded when stored."""
    finite = True
    for j in range(row.size):
        finite &= isfinite(row[j])
    if not finite:
        fault[0] = 1
