"""Float64 reductions in a fixed order, which give the same bits on every run.

A reduction has two stages. Each block first reduces its threads' values to one partial::

    @float64_kernel
    def _dot_partials(x: Array, y: Array, partials: Array) -> None:
        own = 0.0
        for i in range(thread_index(), x.size, grid_size()):
            own += np.float64(x[i]) * np.float64(y[i])
        keep_sum(partials, 0, own)

    partials = new_partials(x.size, 1)
    launch(_dot_partials, partials.shape[1], x, y, partials)

Whoever needs the result finishes it, which saves a launch. A kernel calls `sum_of(partials[0])` in
every block, and the host fetches the partials.

The device functions here hold barriers, but for `larger`, `add_square` and `root`. Every thread of
a block must make the same calls, so none may sit under a condition or in a loop that differs among
threads. Every thread gets the result. Maxima and norms keep NaN.
"""

import math

import numpy as np

from fastopt_kernels.arrays import Array, device_module, ieee_silently
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    RESIDENT_BLOCKS,
    WARP,
    blocks_for,
    cuda,
    device_function,
    float64_kernel,
    launch,
    thread_index,
)

MOST_PARTIALS = 132 * RESIDENT_BLOCKS
"""The blocks of a streaming kernel that an H100, with its 132 multiprocessors, runs at once.

More would end on a part-filled wave. The number is fixed, so that the bits suit every card.
"""

Squares = tuple[float, float, float]
NO_SQUARES: Squares = (0.0, 0.0, 0.0)

# Values beyond these bounds are rescaled, so that their squares neither vanish nor overflow.
_TINY, _HUGE, _RESCALE = 2.0**-450, 2.0**450, 2.0**600


def new_partials(size: int, rows: int) -> Array:
    """Room for so many reductions over `size` items, with a column for each block to launch."""
    return device_module().empty((rows, min(blocks_for(size), MOST_PARTIALS)), np.float64)


@ieee_silently
def fetch_sums_and_max(partials: Array) -> list[float]:
    """Wait for the device. Return the sum of each row but the last, and then that one's maximum."""
    rows = partials.get()
    return [*rows[:-1].sum(axis=1).tolist(), float(rows[-1].max())]


def group_width(size: int) -> int:
    """The narrowest group, up to a whole block, that has a thread for each of `size` items."""
    return min(1 << max(size - 1, 0).bit_length(), BLOCK)


@device_function
def _reduce_group(own: float, width: int, is_max: bool) -> float:
    values = cuda.shared.array(BLOCK, np.float64)
    thread = cuda.threadIdx.x
    lane = thread & (width - 1)
    values[thread] = own
    cuda.syncthreads()
    half = width >> 1
    while half:
        if lane < half:
            first, second = values[thread], values[thread + half]
            values[thread] = larger(first, second) if is_max else first + second
        cuda.syncthreads()
        half >>= 1
    result: float = values[thread - lane]
    cuda.syncthreads()  # Or the next call could overwrite the result before all have read it.
    return result


@device_function
def group_sum(own: float, width: int) -> float:
    """The sum over this thread's run of `width` threads, a power of two up to `BLOCK`."""
    return _reduce_group(own, width, False)


@device_function
def group_max(own: float, width: int) -> float:
    return _reduce_group(own, width, True)


@device_function
def group_norm(own: float, width: int) -> float:
    largest = group_max(abs(own), width)
    scale = largest if 0.0 < largest < math.inf else 1.0
    ratio = own / scale
    return math.sqrt(group_sum(ratio * ratio, width)) * scale


@device_function
def block_sum(own: float) -> float:
    return group_sum(own, BLOCK)


@device_function
def keep_sum(partials: Array, row: int, own: float) -> None:
    """Store the sum over this block's threads, as its partial in a row."""
    _keep(partials, row, block_sum(own))


@device_function
def keep_max(partials: Array, row: int, own: float) -> None:
    _keep(partials, row, group_max(own, BLOCK))


@device_function
def keep_norm(partials: Array, row: int, own: Squares) -> None:
    _keep(partials, row, group_norm(root(own), BLOCK))


@device_function
def _keep(partials: Array, row: int, value: float) -> None:
    if cuda.threadIdx.x == 0:
        partials[row, cuda.blockIdx.x] = value


@device_function
def larger(first: float, second: float) -> float:
    """The maximum, or NaN if either is. On a GPU, `max` drops NaN."""
    return first if (first > second) | (first != first) else second


@device_function
def add_square(squares: Squares, value: float) -> Squares:
    """Add to one thread's sum of squares, which starts as `NO_SQUARES` and ends in `root`.

    Tiny, ordinary and huge values are summed apart (Blue, ACM TOMS 4(1), 1978), so one pass serves.
    """
    tiny, ordinary, huge = squares
    size = abs(np.float64(value))
    if isinstance(value, np.float32):  # Settled while compiling: every such square fits.
        return tiny, ordinary + size * size, huge
    # With no branch to wait for, a loop's next loads can start early.
    is_tiny, is_huge = size < _TINY, size > _HUGE
    size *= _RESCALE if is_tiny else 1 / _RESCALE if is_huge else 1.0
    square = size * size
    return (
        tiny + (square if is_tiny else 0.0),
        ordinary + (0.0 if is_tiny | is_huge else square),
        huge + (square if is_huge else 0.0),
    )


@device_function
def root(squares: Squares) -> float:
    """The norm of the values given to `add_square`. `group_norm` combines those of threads."""
    tiny, ordinary, huge = squares
    if huge != 0.0:
        return math.sqrt(huge + ordinary / _RESCALE / _RESCALE) * _RESCALE
    if ordinary != 0.0:
        return math.sqrt(ordinary + tiny / _RESCALE / _RESCALE)
    return math.sqrt(tiny) / _RESCALE


@device_function
def sum_of(values: Array) -> float:
    """The sum of a one-dimensional array, such as a row of partials, taken by one block."""
    own = 0.0
    for i in range(cuda.threadIdx.x, values.size, BLOCK):
        own += values[i]
    return block_sum(own)


@device_function
def max_of(values: Array) -> float:
    """The maximum of a one-dimensional array, taken by one block."""
    own = -math.inf
    for i in range(cuda.threadIdx.x, values.size, BLOCK):
        own = larger(own, values[i])
    return group_max(own, BLOCK)


@device_function
def norm_of(values: Array) -> float:
    """The Euclidean norm of a one-dimensional array, taken by one block."""
    squares = NO_SQUARES
    for i in range(cuda.threadIdx.x, values.size, BLOCK):
        squares = add_square(squares, values[i])
    return group_norm(root(squares), BLOCK)


@device_function
def sum_rows(partials: Array, totals: Array) -> None:
    """Sum each row with one warp. The whole block may read `totals` afterwards."""
    lane = cuda.threadIdx.x % WARP
    for first in range(0, totals.size, BLOCK // WARP):
        row, own = first + cuda.threadIdx.x // WARP, 0.0
        if row < totals.size:
            for part in range(lane, partials.shape[1], WARP):
                own += partials[row, part]
        total = group_sum(own, WARP)
        if row < totals.size and lane == 0:
            totals[row] = total
    cuda.syncthreads()


def finish_norms(partials: Array) -> Array:
    """The norm of each row, as a new device array. It takes one launch, and does not wait."""
    norms, width = device_module().empty(len(partials), np.float64), group_width(partials.shape[1])
    launch(_finish_norms, -(-norms.size * width // BLOCK), partials, width, norms)
    return norms


@float64_kernel
def _finish_norms(partials: Array, width: int, results: Array) -> None:
    row, lane = thread_index() // width, cuda.threadIdx.x % width
    squares = NO_SQUARES
    for i in range(lane, partials.shape[1] if row < results.size else 0, width):
        squares = add_square(squares, partials[row, i])
    result = group_norm(root(squares), width)
    if lane == 0 and row < results.size:
        results[row] = result
