"""Serial float64 sums that the quasi-Newton kernels share.

Loops count in unsigned integers, which spares Numba's test for negative indices and so lets them
vectorise without taking slices.
"""

from __future__ import annotations

import math

import numpy as np
from numba import uint64

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel, summing_kernel


@summing_kernel
def four_dots(matrix: Array, row: int, end_row: int, start: int, v: Array, out: Array) -> None:
    """Multiply up to four rows, from column `start` on, by v, and store at the rows' indices.

    Four rows share each load of v, and give the memory system four streams to fetch at once.
    """
    last = end_row - 1
    r0, r1, r2, r3 = row, min(row + 1, last), min(row + 2, last), min(row + 3, last)
    sum0 = sum1 = sum2 = sum3 = 0.0
    for i in range(uint64(v.size)):
        value, column = np.float64(v[i]), uint64(start) + i
        sum0 += matrix[r0, column] * value
        sum1 += matrix[r1, column] * value
        sum2 += matrix[r2, column] * value
        sum3 += matrix[r3, column] * value
    out[r3], out[r2], out[r1], out[r0] = sum3, sum2, sum1, sum0


@summing_kernel
def pair_sums(s: Array, y: Array) -> tuple[float, float, float]:
    """s·y, s·s and y·y."""
    sy = ss = yy = 0.0
    for i in range(uint64(s.size)):
        s_i, y_i = float(np.float64(s[i])), float(np.float64(y[i]))
        sy += s_i * y_i
        ss += s_i * s_i
        yy += y_i * y_i
    return sy, ss, yy


@kernel
def all_finite(values: Array) -> bool:
    count = 0
    for i in range(values.size):
        count += abs(values[i]) < math.inf
    return bool(count == values.size)


@kernel
def column_totals(partials: Array) -> Array:
    """Add the blocks' rows of sums, in order."""
    totals = np.zeros(partials.shape[1])
    for block in range(len(partials)):
        for column in range(totals.size):
            totals[column] += partials[block, column]
    return totals
