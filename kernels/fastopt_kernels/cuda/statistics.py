"""Statistics of a batch of gradient samples, in one pass over them.

A block copies a tile of the samples to shared memory. It takes the columns' moments on the way, and
then reads the tile along its rows for the norms. Tiles are as wide as the samples allow, up to a
block: if they are narrower, several threads share each column. Where there are too few columns to
occupy the card, several blocks do too. Each of those threads holds the moments of one *slice* of
the column, and a second launch merges the slices (Chan, Golub and LeVeque, 1983).

All moments are measured from the first row, so that a large mean costs no accuracy.
"""

import math
from typing import NamedTuple

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.reduction import (
    MOST_PARTIALS,
    NO_SQUARES,
    add_square,
    block_sum,
    finish_norms,
    group_sum,
    group_width,
    root,
    sum_of,
)
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    WARP,
    cuda,
    device_function,
    float64_kernel,
    launch,
    streaming,
    thread_index,
)

_DEPTH = 16  # Elements of a tile for each thread.
_LOG2_WARP, _LOG2_BLOCK = WARP.bit_length() - 1, BLOCK.bit_length() - 1
_PADDED_BLOCK = BLOCK + BLOCK // WARP  # The gaps keep reads along rows in separate banks.
_PADDED_TILE = _PADDED_BLOCK * _DEPTH
_HEADROOM = 2.0 * _DEPTH  # The most by which measuring from a pivot can inflate a spread.
_TILES_PER_SLICE = 4
_MOST_NORMS_FOR_ONE_BLOCK = 1 << 14

Moments = tuple[float, float, float]
"""A count of rows, their mean's offset from the first row, and their share of the variance."""


class _Plan(NamedTuple):
    """The shape of the tiles. Worked out on the device, these would each take registers."""

    width: int
    log2_width: int
    lanes: int  # The threads that share a column.
    height: int
    lane_stride: int  # Elements between one thread's rows.
    across_stride: int  # Columns between one block's tiles.
    down_stride: int  # Rows between them.
    weight: float  # Of each squared deviation in the variance.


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
    lanes = BLOCK // width
    height = lanes * _DEPTH
    down = min(-(-k // (height * _TILES_PER_SLICE)), MOST_PARTIALS // across)
    slice_count = down * lanes
    slices = xp.empty((3, n if slice_count > 1 else 0, slice_count), np.float64)
    variance_partials = xp.empty(across * down, np.float64)
    norm_partials = xp.empty((k, across), np.float64)
    plan = _Plan(
        width=width,
        log2_width=width.bit_length() - 1,
        lanes=lanes,
        height=height,
        lane_stride=lanes * n,
        across_stride=across * width,
        down_stride=down * height,
        weight=1 / (k - 1) if k > 1 else math.nan,
    )
    results = mean, variance, variance_partials
    launch(_reduce_tiles, across * down, samples.ravel(), plan, slices, norm_partials, *results)
    if slices.size:
        width = group_width(slice_count)
        blocks = -(-n * width // BLOCK)
        variance_partials = xp.empty(blocks, np.float64)
        launch(_merge_slices, blocks, samples, width, slices, mean, variance, variance_partials)
    return variance_partials, norm_partials


@streaming
@float64_kernel
def _reduce_tiles(
    samples: Array,
    plan: _Plan,
    slices: Array,
    norm_partials: Array,
    mean: Array,
    variance: Array,
    variance_partials: Array,
) -> None:
    """The samples are flat. A `range` with a variable step would start with a division."""
    tile = cuda.shared.array(_PADDED_TILE, samples.dtype)
    variance_sums = cuda.shared.array(BLOCK, np.float64)  # One for each thread, to spare registers.
    (k, across), n, thread = norm_partials.shape, mean.size, _thread()
    block, blocks_across = np.uint32(cuda.blockIdx.x), np.uint32(across)
    block_row, block_column = int(block // blocks_across), int(block % blocks_across)
    lane, variance_sums[thread] = thread >> plan.log2_width, 0.0
    left = block_column * plan.width
    while left < max(n, 1):
        column = left + (thread & (plan.width - 1))
        origin = np.float64(samples[np.uint64(column)]) if column < n else 0.0
        moments, top = (0.0, 0.0, 0.0), block_row * plan.height
        while top < k:
            # Each row of the tile has a thread to finish its norm. Its load starts with the tile's.
            has_row = thread < min(plan.height, k - top)
            own_norm = np.uint64(top + thread), np.uint64(block_column)
            norm = norm_partials[own_norm] if has_row and left >= plan.across_stride else 0.0
            rows_left = ((k - top - lane + plan.lanes - 1) << plan.log2_width) >> _LOG2_BLOCK
            if rows_left > 0 and column < n:
                first, count = (top + lane) * n + column, min(rows_left, _DEPTH)
                moments = _merged(
                    moments, _load_column(tile, samples, plan, first, count, origin), plan.weight
                )
            else:
                for i in range(_DEPTH):
                    tile[_down(i)] = 0
            norm = _add_norms(norm, tile, plan.width // _DEPTH, has_row)
            if has_row:
                norm_partials[own_norm] = norm
            top += plan.down_stride
        if column < n and slices.size:
            for i in range(3):
                slices[i, np.uint64(column), np.uint64(block_row * plan.lanes + lane)] = moments[i]
        elif column < n:
            mean[np.uint64(column)], variance[np.uint64(column)] = origin + moments[1], moments[2]
            variance_sums[thread] += moments[2]
        left += plan.across_stride
    variance_sum = block_sum(variance_sums[thread])
    if thread == 0:
        variance_partials[cuda.blockIdx.x] = variance_sum


@device_function
def _thread() -> int:
    """The mask gives the compiler its range, which spares each index a test for being negative."""
    return int(cuda.threadIdx.x & (BLOCK - 1))


@device_function
def _padded(position: int) -> int:
    return position + (position >> _LOG2_WARP)


@device_function
def _down(i: int) -> int:
    """Where the i-th element of this thread's column lies in the padded tile."""
    return int(np.uint32(i * _PADDED_BLOCK + _padded(_thread())))


@device_function
def _load_column(
    tile: Array, samples: Array, plan: _Plan, first: int, count: int, origin: float
) -> Moments:
    """Copy this thread's `count` elements to the tile, and take their moments on the way.

    They are measured from a pivot among them, so one pass loses at most four bits of the float64.
    Past the last, it reads the pivot again: a test that skipped a load would hold back the others.
    """
    pivot = np.float64(samples[np.uint64(first)])
    pivot = pivot if math.isfinite(pivot) else np.float64(0)
    index, total, squares, gain = first, 0.0, 0.0, plan.weight / _HEADROOM
    for i in range(_DEPTH):
        tile[_down(i)] = value = samples[np.uint64(index)]
        deviation = np.float64(value) - pivot
        total += deviation
        squares += deviation * gain * deviation
        index = index + plan.lane_stride if i + 1 < count else first
    shift = total / count
    # Fused, it stays infinite if the squares overflowed. If they underflowed, it can be negative.
    spread = cuda.fma(-total * gain, shift, squares)
    return float(count), (pivot - origin) + shift, 0.0 if spread < 0 else spread * _HEADROOM


@device_function
def _weight(k: int) -> float:
    """Each squared deviation's weight in the variance of k rows."""
    return 1 / (k - 1) if k > 1 else math.nan


@device_function
def _merged(old: Moments, new: Moments, weight: float) -> Moments:
    (old_count, old_offset, old_spread), (count, offset, spread) = old, new
    share, shift = count / (old_count + count), offset - old_offset
    spread += old_spread + old_count * share * weight * shift * shift
    return old_count + count, old_offset + share * shift, spread


@device_function
def _add_norms(norm: float, tile: Array, threads_per_row: int, has_row: bool) -> float:
    """`norm` joined with that of the tile's row whose number is this thread's, if it has one.

    Every thread sums `_DEPTH` squares along a row. The second barrier frees the tile for reuse, and
    the next call's first frees the pieces.
    """
    pieces, thread = cuda.shared.array((_PADDED_BLOCK, 3), np.float64), _thread()
    cuda.syncthreads()
    squares, first = NO_SQUARES, _padded(thread * _DEPTH)
    for i in range(_DEPTH):
        squares = add_square(squares, tile[first + i])
    own = _padded(thread)
    pieces[own, 0], pieces[own, 1], pieces[own, 2] = squares
    cuda.syncthreads()
    if not has_row:
        return norm
    tiny, ordinary, huge = add_square(NO_SQUARES, norm)
    first = _padded(thread * threads_per_row)
    for i in range(_DEPTH):
        if i < threads_per_row:
            piece = pieces[np.uint32(first + i)]
            tiny, ordinary, huge = tiny + piece[0], ordinary + piece[1], huge + piece[2]
    return root((tiny, ordinary, huge))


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
