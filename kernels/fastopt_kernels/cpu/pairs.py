"""Serial float64 sums that the quasi-Newton kernels share."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.runtime import kernel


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
