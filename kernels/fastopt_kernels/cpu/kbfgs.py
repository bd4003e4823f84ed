"""The passes over a layer's matrices that K-BFGS makes between its matrix products.

Threads take whole rows, or whole columns of a mean, so their number changes no result.
"""

from __future__ import annotations

from math import isfinite
from typing import Any

import numpy as np
from numba import prange
from numba.extending import register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel, share, thread_count, threaded_kernel
from fastopt_kernels.interface.kbfgs import Blend

_THREADED_FROM = 1 << 17


def flushed(c: Blend, value: float) -> float:
    """Zero in place of a subnormal number. The CUDA back end compiles this formula too."""
    return c.tiny - c.tiny if abs(value) < c.tiny else value


_flushed = register_jitable(flushed)


def column_means(rows: Array, means: Array, fault: Array) -> None:
    threads = thread_count(rows.size, _THREADED_FROM)
    if threads > 1:
        _column_means_threaded(rows, means, fault, threads)
    else:
        _column_means(rows, means, fault, 0, means.size)


@kernel
def _column_means(rows: Array, means: Array, fault: Array, first: int, end: int) -> None:
    # Sums of a thread's own keep it from sharing a cache line of `means` with its neighbour.
    sums = np.zeros(end - first)
    for i in range(len(rows)):
        row = rows[i, first:end]
        for j in range(row.size):
            sums[j] += row[j]
    for j in range(sums.size):
        means[first + j] = sums[j] / len(rows)
    _check(sums, fault)


@threaded_kernel
def _column_means_threaded(rows: Array, means: Array, fault: Array, threads: int) -> None:
    for thread in prange(threads):
        first, end = share(means.size, np.int64(thread), threads)
        _column_means(rows, means, fault, first, end)


def average_inputs(
    new: Array, old: Array, gram: Array, means: Array, c: Blend, fault: Array
) -> None:
    border = means.astype(new.dtype)
    threads = thread_count(new.size, _THREADED_FROM)
    if threads > 1:
        _average_inputs_threaded(new, old, gram, border, c, fault, threads)
    else:
        _average_inputs(new, old, gram, border, c, fault, 0, len(new))


@kernel
def _average_inputs(
    new: Array, old: Array, gram: Array, border: Array, c: Blend, fault: Array, first: int, end: int
) -> None:
    n, k = len(new), len(gram)
    for i in range(first, end):
        new_row, old_row = new[i], old[i]
        terms, gain = (gram[i], c.gain) if i < k else (border, c.extra_gain)
        for j in range(k):
            new_row[j] = _flushed(c, c.keep * old_row[j] + gain * terms[j])
        if k < n:
            new_row[k] = _flushed(c, c.keep * old_row[k] + c.extra_gain * border[i])
        _check(new_row, fault)


@threaded_kernel
def _average_inputs_threaded(
    new: Array, old: Array, gram: Array, border: Array, c: Blend, fault: Array, threads: int
) -> None:
    for thread in prange(threads):
        first, end = share(len(new), np.int64(thread), threads)
        _average_inputs(new, old, gram, border, c, fault, first, end)


def average_gradient(
    new: Array, old: Array, offset: int, gradient: Array, block: Array, c: Blend, fault: Array
) -> None:
    threads = thread_count(block.size, _THREADED_FROM)
    if threads > 1:
        _average_gradient_threaded(new, old, offset, gradient, block, c, fault, threads)
    else:
        _average_gradient(new, old, offset, gradient, block, c, fault, 0, len(block))


@kernel
def _average_gradient(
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
            new_row[j] = _flushed(c, c.keep * old_row[j] + c.gain * g[j] + c.extra_gain * w[j])
        _check(new_row, fault)


@threaded_kernel
def _average_gradient_threaded(
    new: Array,
    old: Array,
    offset: int,
    gradient: Array,
    block: Array,
    c: Blend,
    fault: Array,
    threads: int,
) -> None:
    for thread in prange(threads):
        first, end = share(len(block), np.int64(thread), threads)
        _average_gradient(new, old, offset, gradient, block, c, fault, first, end)


def descend(block: Array, direction: Array, offset: int, lr: Any, fault: Array) -> None:
    threads = thread_count(block.size, _THREADED_FROM)
    if threads > 1:
        _descend_threaded(block, direction, offset, lr, fault, threads)
    else:
        _descend(block, direction, offset, lr, fault, 0, len(block))


@kernel
def _descend(
    block: Array, direction: Array, offset: int, lr: float, fault: Array, first: int, end: int
) -> None:
    for i in range(first, end):
        w, d = block[i], direction[i, offset:]
        for j in range(w.size):
            w[j] -= lr * d[j]
        _check(w, fault)


@threaded_kernel
def _descend_threaded(
    block: Array, direction: Array, offset: int, lr: float, fault: Array, threads: int
) -> None:
    for thread in prange(threads):
        first, end = share(len(block), np.int64(thread), threads)
        _descend(block, direction, offset, lr, fault, first, end)


@kernel
def _check(row: Array, fault: Array) -> None:
    """Read a row back while it is in the first-level cache, as it was rounded when stored."""
    finite = True
    for j in range(row.size):
        finite &= isfinite(row[j])
    if not finite:
        fault[0] = 1
