"""Statistics of a batch of gradient samples, in one pass over them."""

from __future__ import annotations

import math

import numpy as np
from numba import prange

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel, share, thread_count, threaded_kernel
from fastopt_kernels.cpu.sums import euclidean_norm, total

_BLOCK = 1024  # Columns whose running moments stay in the first-level cache.
_THREADED_FROM = 1 << 15


def gradient_stats(samples: Array) -> tuple[Array, Array, Array]:
    k, n = samples.shape
    blocks = -(-n // _BLOCK)
    mean, variance = np.empty(n, samples.dtype), np.empty(n, samples.dtype)
    block_norms, block_variances = np.empty((k, blocks)), np.empty(blocks)
    threads = min(blocks, thread_count(samples.size, _THREADED_FROM))
    if threads > 1:
        _reduce_threaded(samples, mean, variance, block_norms, block_variances, threads)
    else:
        _reduce(samples, mean, variance, block_norms, block_variances, 0, blocks)
    summary = np.empty(2)
    _summarise(block_norms, block_variances, n, summary)
    return mean, variance, summary


@kernel
def _reduce(
    samples: Array,
    mean: Array,
    variance: Array,
    block_norms: Array,
    block_variances: Array,
    first_block: int,
    end_block: int,
) -> None:
    k, n = samples.shape
    scratch = np.empty((2, min(n, _BLOCK)))
    for block in range(first_block, end_block):
        start, stop = block * _BLOCK, min(n, (block + 1) * _BLOCK)
        offset, spread = scratch[0, : stop - start], scratch[1, : stop - start]
        origin = samples[0, start:stop]
        for j in range(offset.size):
            offset[j] = 0.0
            spread[j] = 0.0 if k > 1 else math.nan
        block_norms[0, block] = euclidean_norm(origin)
        for i in range(1, k):
            row = samples[i, start:stop]
            _add_row(row, origin, offset, spread, i, k)
            block_norms[i, block] = euclidean_norm(row)
        block_mean, block_variance = mean[start:stop], variance[start:stop]
        for j in range(offset.size):
            block_mean[j] = origin[j] + offset[j]
            block_variance[j] = spread[j]
        block_variances[block] = total(spread)


@kernel
def _add_row(row: Array, origin: Array, offset: Array, spread: Array, i: int, k: int) -> None:
    """Welford's update by row i of k. Measuring from the first row removes a large mean."""
    mean_gain, spread_gain = 1 / (i + 1), i / ((i + 1) * (k - 1))
    for j in range(row.size):
        deviation = (np.float64(row[j]) - np.float64(origin[j])) - offset[j]
        offset[j] += mean_gain * deviation
        spread[j] += spread_gain * deviation * deviation


@threaded_kernel
def _reduce_threaded(
    samples: Array,
    mean: Array,
    variance: Array,
    block_norms: Array,
    block_variances: Array,
    threads: int,
) -> None:
    for thread in prange(threads):
        first, end = share(block_variances.size, np.int64(thread), threads)
        _reduce(samples, mean, variance, block_norms, block_variances, first, end)


@kernel
def _summarise(block_norms: Array, block_variances: Array, n: int, summary: Array) -> None:
    k = len(block_norms)
    origin = euclidean_norm(block_norms[0])
    offset, spread = 0.0, 0.0 if k > 1 else math.nan
    for i in range(1, k):
        deviation = (euclidean_norm(block_norms[i]) - origin) - offset
        offset += deviation / (i + 1)
        spread += i / ((i + 1) * (k - 1)) * deviation * deviation
    summary[0] = total(block_variances) / n
    summary[1] = spread
