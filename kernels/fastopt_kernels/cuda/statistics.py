"""Statistics of a batch of gradient samples, in one pass over them.

A block copies a tile of the samples to shared memory. It reads the tile down its columns for the
moments, and then along its rows for the norms. Tiles are as wide as the samples allow, up to a
block: if they are narrower, several threads share each column. Where there are too few columns to
occupy the card, several blocks do too. Each of those threads holds the moments of one *slice* of
the column, and a second launch merges the slices (Chan, Golub and LeVeque, 1983).

All moments are measured from the first row, so that a large mean costs no accuracy.
"""

import math

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import (
    MOST_PARTIALS,
    NO_SQUARES,
    add_square,
    block_sum,
    finish_norms,
    group_norm,
    group_sum,
    group_width,
    root,
    sum_of,
)
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    cuda,
    device_function,
    float64_kernel,
    launch,
    thread_index,
)

_DEPTH = 16  # Elements of a tile for each thread.
_BURST = 8  # Loads in flight at once. All 16 would leave registers for only one resident block.
_PADDED_TILE = BLOCK * (_DEPTH + 1)  # The gaps keep reads along rows in separate banks.
_TILES_PER_SLICE = 4
_MOST_NORMS_FOR_ONE_BLOCK = 1 << 14

Moments = tuple[float, float, float]
"""A count of rows, their mean's offset from the first row, and their share of the variance."""


def gradient_stats(samples: Array) -> tuple[Array, Array, Array]:
    xp, (k, n) = device_module(), samples.shape
    mean, variance = xp.empty(n, samples.dtype), xp.empty(n, samples.dtype)
    summary = xp.empty(2, np.float64)
    variance_partials, norm_partials = _reduce(samples, mean, variance)
    norms = norm_partials[:, 0] if norm_partials.shape[1] == 1 else finish_norms(norm_partials)
    if k <= _MOST_NORMS_FOR_ONE_BLOCK:
        launch(_summarise, 2, variance_partials, n, norms, summary)
    else:
        launch(_summarise, 1, variance_partials, n, norms, summary)
        _reduce(norms.reshape(k, 1), xp.empty(1, np.float64), summary[1:])
    return mean, variance, summary


def _reduce(samples: Array, mean: Array, variance: Array) -> tuple[Array, Array]:
    """Fill `mean` and `variance`. Return partials of the variances' sum, and of each row's norm."""
    xp, (k, n) = device_module(), samples.shape
    width = max(group_width(n), _DEPTH)
    across = max(1, min(-(-n // width), MOST_PARTIALS))
    rows_per_block = BLOCK // width * _DEPTH * _TILES_PER_SLICE
    down = min(-(-k // rows_per_block), MOST_PARTIALS // across)
    slice_count = down * BLOCK // width
    slices = xp.empty((3, n if slice_count > 1 else 0, slice_count), np.float64)
    variance_partials = xp.empty(across * down, np.float64)
    norm_partials = xp.empty((k, across), np.float64)
    results = mean, variance, variance_partials
    launch(_reduce_tiles, across * down, samples, width, slices, norm_partials, *results)
    if slices.size:
        width = group_width(slice_count)
        blocks = -(-n * width // BLOCK)
        variance_partials = xp.empty(blocks, np.float64)
        launch(_merge_slices, blocks, samples, width, slices, mean, variance, variance_partials)
    return variance_partials, norm_partials


@float64_kernel
def _reduce_tiles(
    samples: Array,
    width: int,
    slices: Array,
    norm_partials: Array,
    mean: Array,
    variance: Array,
    variance_partials: Array,
) -> None:
    tile = cuda.shared.array(_PADDED_TILE, np.float64)
    (k, n), across, thread = samples.shape, norm_partials.shape[1], cuda.threadIdx.x
    block_row, block_column = cuda.blockIdx.x // across, cuda.blockIdx.x % across
    lanes, lane = BLOCK // width, thread // width
    height, down = lanes * _DEPTH, cuda.gridDim.x // across
    variance_sum = 0.0
    for left in range(block_column * width, max(n, 1), across * width):
        column = left + thread % width
        origin = np.float64(samples[0, column]) if column < n else 0.0
        moments = 0.0, 0.0, 0.0
        for top in range(block_row * height, k, down * height):
            count = min((k - top - lane + lanes - 1) // lanes, _DEPTH) if column < n else 0
            for first in range(0, count, _BURST):
                # Rereading the last row, where a test could skip it, lets the loads start together.
                for i in range(_BURST):
                    row = top + lane + min(first + i, count - 1) * lanes
                    tile[_down(first + i)] = samples[row, column]
            if count > 0:
                moments = _add_rows(moments, tile, count, origin, _weight(k))
            for i in range(_DEPTH if column >= n else 0):
                tile[_down(i)] = 0.0
            cuda.syncthreads()
            _add_norms(tile, width, norm_partials[top:, block_column], left >= across * width)
        if column < n and slices.size:
            for i in range(3):
                slices[i, column, block_row * lanes + lane] = moments[i]
        elif column < n:
            mean[column], variance[column] = origin + moments[1], moments[2]
            variance_sum += moments[2]
    variance_sum = block_sum(variance_sum)
    if thread == 0:
        variance_partials[cuda.blockIdx.x] = variance_sum


@device_function
def _down(i: int) -> int:
    """Where the i-th element of this thread's column lies in the padded tile."""
    thread: int = cuda.threadIdx.x
    return i * (_PADDED_TILE // _DEPTH) + thread + thread // _DEPTH


@device_function
def _weight(k: int) -> float:
    """Each squared deviation's weight in the variance of k rows."""
    return 1 / (k - 1) if k > 1 else math.nan


@device_function
def _add_rows(moments: Moments, tile: Array, count: int, origin: float, weight: float) -> Moments:
    offset = spread = 0.0
    for i in range(count):
        offset += tile[_down(i)] - origin
    offset /= count
    for i in range(count):
        deviation = (tile[_down(i)] - origin) - offset
        spread += deviation * weight * deviation
    old_count, old_offset, old_spread = moments
    share, shift = count / (old_count + count), offset - old_offset
    spread += old_spread + old_count * share * weight * shift * shift
    return old_count + count, old_offset + share * shift, spread


@device_function
def _add_norms(tile: Array, width: int, norms: Array, has_earlier_columns: bool) -> None:
    """Fold the norms of a tile's rows into `norms`. Its barriers also free the tile for reuse."""
    thread, threads_per_row = cuda.threadIdx.x, width // _DEPTH
    row = thread // threads_per_row
    writes = thread % threads_per_row == 0 and row < norms.size
    squares = NO_SQUARES
    for i in range(_DEPTH if row < norms.size else 0):  # Under an `if`, it unrolls into registers.
        squares = add_square(squares, tile[thread * (_DEPTH + 1) + i])
    if writes and has_earlier_columns:
        squares = add_square(squares, norms[row])
    norm = group_norm(root(squares), threads_per_row)
    if writes:
        norms[row] = norm


@float64_kernel
def _merge_slices(
    samples: Array,
    width: int,
    slices: Array,
    mean: Array,
    variance: Array,
    variance_partials: Array,
) -> None:
    """A group of `width` threads for each column."""
    k, n = samples.shape
    column, lane = thread_index() // width, cuda.threadIdx.x % width
    slice_count = slices.shape[2] if column < n else 0
    offset = spread = 0.0
    for i in range(lane, slice_count, width):
        offset += slices[0, column, i] / k * slices[1, column, i]
    offset = group_sum(offset, width)
    for i in range(lane, slice_count, width):
        shift = slices[1, column, i] - offset
        spread += slices[2, column, i] + slices[0, column, i] * _weight(k) * shift * shift
    variance_sum, spread = block_sum(spread), group_sum(spread, width)
    if lane == 0 and column < n:
        mean[column], variance[column] = samples[0, column] + offset, spread
    if cuda.threadIdx.x == 0:
        variance_partials[cuda.blockIdx.x] = variance_sum


@float64_kernel
def _summarise(variance_partials: Array, n: int, norms: Array, summary: Array) -> None:
    """Block 0 finds the mean variance, and block 1 the variance of the norms."""
    result = _variance_of(norms) if cuda.blockIdx.x else sum_of(variance_partials) / np.float64(n)
    if cuda.threadIdx.x == 0:
        summary[cuda.blockIdx.x] = result


@device_function
def _variance_of(values: Array) -> float:
    offset = spread = 0.0
    for i in range(cuda.threadIdx.x, values.size, BLOCK):
        offset += (values[i] - values[0]) / values.size
    offset = block_sum(offset)
    for i in range(cuda.threadIdx.x, values.size, BLOCK):
        deviation = (values[i] - values[0]) - offset
        spread += deviation * _weight(values.size) * deviation
    return block_sum(spread)
