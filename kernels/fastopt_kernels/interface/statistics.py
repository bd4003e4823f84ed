"""Statistics of a batch of gradient samples."""

from typing import Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class Statistics(Protocol):
    def gradient_stats(self, samples: Array) -> tuple[Array, Array, Array]:
        """Reduce (k, n) samples in C order, with k >= 1 and n >= 0.

        Returns:
            Each column's mean and variance, in the samples' dtype, and two float64 numbers in
            one array: the mean of those variances, and the variance of the rows' norms.
            Variances divide by k - 1, and are NaN when k is 1.
        """


STATISTICS = Family[Statistics]("statistics")
