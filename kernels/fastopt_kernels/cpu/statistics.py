"""Statistics of a batch of gradient samples, in one pass over them."""

import math

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel
from fastopt_kernels.cpu.sums import euclidean_norm, total
from fastopt_kernels.cpu.threads import parallel_for, thread_count

_BLOCK = 4096  # Columns whose running moments, and a few rows of them, stay in a core's cache.
_ABREAST = 4  # Rows read at once. One alone cannot keep enough loads in flight.
_THREADED_FROM = 1 << 15

Pair = tuple[float, float]


def gradient_stats(samples: Array) -> tuple[Array, Array, Array]:
    n, summary = samples.shape[1], np.empty(2)
    mean, variance = np.empty(n, samples.dtype), np.empty(n, samples.dtype)
    if n <= _BLOCK:  # Then the threads' code need not even be compiled.
        _of_one_block(samples, mean, variance, summary)
    else:
        _of_blocks(samples, mean, variance, summary, thread_count(samples.size, _THREADED_FROM))
    return mean, variance, summary


@kernel
def _of_one_block(samples: Array, mean: Array, variance: Array, summary: Array) -> None:
    k, n = samples.shape
    norms, total_variance = np.empty((k, 1)), np.empty(1)
    _reduce(samples, mean, variance, norms, total_variance, np.int64(0), np.int64(1))
    _summarise(norms, total_variance, n, summary)


@kernel
def _of_blocks(samples: Array, mean: Array, variance: Array, summary: Array, threads: int) -> None:
    k, n = samples.shape
    blocks = -(-n // _BLOCK)
    block_norms, block_variances = np.empty((k, blocks)), np.empty(blocks)
    parallel_for(threads, blocks, _reduce, (samples, mean, variance, block_norms, block_variances))
    _summarise(block_norms, block_variances, n, summary)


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
        for first_row in range(1, k, _ABREAST):
            _add_rows(samples, first_row, start, offset, spread)
            for i in range(first_row, min(first_row + _ABREAST, k)):
                block_norms[i, block] = euclidean_norm(samples[i, start:stop])
        block_mean, block_variance = mean[start:stop], variance[start:stop]
        for j in range(offset.size):
            block_mean[j] = origin[j] + offset[j]
            block_variance[j] = spread[j]
        block_variances[block] = total(spread)


@kernel
def _add_rows(samples: Array, i: int, start: int, offset: Array, spread: Array) -> None:
    """Welford's update by four rows from row i. Measuring from row 0 removes a large mean."""
    stop = start + offset.size
    origin = samples[0, start:stop]
    a, b = _weighted_row(samples, i, start, stop), _weighted_row(samples, i + 1, start, stop)
    c, d = _weighted_row(samples, i + 2, start, stop), _weighted_row(samples, i + 3, start, stop)
    for j in range(offset.size):
        base, moments = np.float64(origin[j]), (offset[j], spread[j])
        moments = _welford(moments, a[0][j] - base, a[1])
        moments = _welford(moments, b[0][j] - base, b[1])
        moments = _welford(moments, c[0][j] - base, c[1])
        offset[j], spread[j] = _welford(moments, d[0][j] - base, d[1])


@kernel
def _weighted_row(samples: Array, i: int, start: int, stop: int) -> tuple[Array, Pair]:
    """Part of row i, with its gains. Past the last row, a stand-in that has no weight."""
    k = len(samples)
    if i >= k:
        return samples[0, start:stop], (0.0, 0.0)
    return samples[i, start:stop], _gains(i, k)


@kernel
def _gains(i: int, k: int) -> Pair:
    """What sample i of k adds to the mean, and to the final variance, for a deviation of one."""
    return 1 / (i + 1), i / ((i + 1) * (k - 1))


@kernel
def _welford(moments: Pair, value: float, gains: Pair) -> Pair:
    deviation = value - moments[0]
    return moments[0] + gains[0] * deviation, moments[1] + gains[1] * deviation * deviation


@kernel
def _summarise(block_norms: Array, block_variances: Array, n: int, summary: Array) -> None:
    k = len(block_norms)
    origin = euclidean_norm(block_norms[0])
    moments = 0.0, 0.0 if k > 1 else math.nan
    for i in range(1, k):
        moments = _welford(moments, euclidean_norm(block_norms[i]) - origin, _gains(i, k))
    summary[0] = total(block_variances) / n
    summary[1] = moments[1]
