"""Float64 reductions in a fixed order, which give the same bits on every run.

A reduction has two stages. Each block first reduces its threads' values to one partial::

    @float64_kernel
    def _dot_partials(x: Array, y: Array, partials: Array) -> None:
        own = 0.0
        for i in range(thread_index(), x.size, grid_size()):
            own += np.float64(x[i]) * np.float64(y[i])
        total = block_sum(own)
        if cuda.threadIdx.x == 0:
            partials[cuda.blockIdx.x] = total

    partials = new_partials(x.size)
    launch(_dot_partials, partials.shape[-1], x, y, partials)

The kernel that needs the result then calls `sum_of(partials)`, in every block, which saves a
launch. If none does, `finish_sums(partials)` leaves it in a device array. Neither waits.

The device functions named `block_*`, `group_*` and `*_of` hold barriers: every thread of a block
must make the same calls, so none may sit under a condition or in a loop that differs among threads.
Every thread gets the result. Maxima and norms keep NaN.
"""

import math

import numpy as np

from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.cuda.runtime import (
    BLOCK,
    RESIDENT_BLOCKS,
    Kernel,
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


def partial_count(size: int) -> int:
    """How many blocks share a reduction over `size` items. There is always at least one."""
    return min(blocks_for(size), MOST_PARTIALS)


def new_partials(size: int, *results: int) -> Array:
    """Room for reductions over `size` items: float64 of shape (*results, blocks)."""
    return device_module().empty((*results, partial_count(size)), np.float64)


def group_width(size: int) -> int:
    """The narrowest group, up to a whole block, that has a thread for each of `size` items."""
    return min(1 << max(size - 1, 0).bit_length(), BLOCK)


@device_function
def group_sum(own: float, width: int) -> float:
    """The sum over this thread's run of `width` threads, a power of two up to `BLOCK`."""
    values = cuda.shared.array(BLOCK, np.float64)
    thread = cuda.threadIdx.x
    lane = thread & (width - 1)
    values[thread] = own
    cuda.syncthreads()
    half = width >> 1
    while half:
        if lane < half:
            values[thread] += values[thread + half]
        cuda.syncthreads()
        half >>= 1
    result: float = values[thread - lane]
    cuda.syncthreads()  # Or the next call could overwrite the result before all have read it.
    return result


@device_function
def group_max(own: float, width: int) -> float:
    """The maximum over this thread's run of `width` threads, a power of two up to `BLOCK`."""
    values = cuda.shared.array(BLOCK, np.float64)
    thread = cuda.threadIdx.x
    lane = thread & (width - 1)
    values[thread] = own
    cuda.syncthreads()
    half = width >> 1
    while half:
        if lane < half:
            values[thread] = larger(values[thread], values[thread + half])
        cuda.syncthreads()
        half >>= 1
    result: float = values[thread - lane]
    cuda.syncthreads()
    return result


@device_function
def group_norm(own: float, width: int) -> float:
    """The Euclidean norm of the values held by this thread's run of `width` threads."""
    largest = group_max(abs(own), width)
    scale = largest if 0.0 < largest < math.inf else 1.0
    ratio = own / scale
    return math.sqrt(group_sum(ratio * ratio, width)) * scale


@device_function
def block_sum(own: float) -> float:
    return group_sum(own, BLOCK)


@device_function
def block_max(own: float) -> float:
    return group_max(own, BLOCK)


@device_function
def block_norm(own: float) -> float:
    return group_norm(own, BLOCK)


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
    """The norm of the values given to `add_square`. Pass it to `block_norm` to combine threads."""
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
    return block_max(own)


@device_function
def norm_of(values: Array) -> float:
    """The Euclidean norm of a one-dimensional array, taken by one block."""
    squares = NO_SQUARES
    for i in range(cuda.threadIdx.x, values.size, BLOCK):
        squares = add_square(squares, values[i])
    return block_norm(root(squares))


def finish_sums(partials: Array) -> Array:
    """The sums along the last axis of partials in C order, as a new device array. One launch."""
    return _finish(_finish_sums, partials)


def finish_norms(partials: Array) -> Array:
    """Like `finish_sums`, for partials that came from `block_norm`."""
    return _finish(_finish_norms, partials)


def _finish(function: Kernel, partials: Array) -> Array:
    results = device_module().empty(partials.shape[:-1], np.float64)
    rows = partials.reshape(results.size, partials.shape[-1])
    width = group_width(rows.shape[1])
    launch(function, -(-results.size * width // BLOCK), rows, width, results.reshape(-1))
    return results


@float64_kernel
def _finish_sums(partials: Array, width: int, results: Array) -> None:
    row, lane = thread_index() // width, cuda.threadIdx.x % width
    own = 0.0
    for i in range(lane, partials.shape[1] if row < results.size else 0, width):
        own += partials[row, i]
    result = group_sum(own, width)
    if lane == 0 and row < results.size:
        results[row] = result


@float64_kernel
def _finish_norms(partials: Array, width: int, results: Array) -> None:
    row, lane = thread_index() // width, cuda.threadIdx.x % width
    squares = NO_SQUARES
    for i in range(lane, partials.shape[1] if row < results.size else 0, width):
        squares = add_square(squares, partials[row, i])
    result = group_norm(root(squares), width)
    if lane == 0 and row < results.size:
        results[row] = result
