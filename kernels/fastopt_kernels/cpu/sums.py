"""Serial float64 reductions over one block, which other kernels call.

Each gives the same bits wherever it runs. A kernel that cuts its arrays into blocks of a fixed
size, and adds the blocks' results in order, thus gives the same bits for any number of threads.
"""

import math

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel, summing_kernel
from fastopt_kernels.formulas.storage import widened

# Above this, squares that underflowed are far too small to matter to their sum.
_SAFE_SUM_OF_SQUARES = 2.0**-900
_RESCALE = 2.0**600


@summing_kernel
def total(values: Array) -> float:
    result = 0.0
    for i in range(values.size):
        result += values[i]
    return result


@summing_kernel
def dot(first: Array, second: Array) -> float:
    result = 0.0
    for i in range(first.size):
        result += float(np.float64(first[i]) * np.float64(second[i]))
    return result


@summing_kernel
def sum_of_squares(values: Array) -> float:
    result = 0.0
    for i in range(values.size):
        value = float(np.float64(widened(values[i])))
        result += value * value
    return result


@kernel
def euclidean_norm(values: Array) -> float:
    """The norm, which overflows or vanishes only if it does not fit in a float64."""
    return norm_from_squares(sum_of_squares(values), values)  # type: ignore[no-any-return]


@kernel
def norm_from_squares(squares: float, values: Array) -> float:
    """The root of the values' plain sum of squares, summed again with a scale if out of range."""
    if values.itemsize <= 4 or _SAFE_SUM_OF_SQUARES < squares < math.inf:
        return math.sqrt(squares)
    scale = 1 / _RESCALE if squares > 1 else _RESCALE
    squares = 0.0
    if count_nonzero(values):  # Blocks of zeros are common, and this loop does not vectorise.
        for i in range(values.size):
            squares += (values[i] * scale) ** 2
    return math.sqrt(squares) / scale


@kernel
def count_nonzero(values: Array) -> int:
    count = 0
    for i in range(values.size):
        count += values[i] != 0
    return count
