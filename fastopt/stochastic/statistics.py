"""The mean and the variances of a batch of gradient samples."""

import math
from typing import Any, NamedTuple

from fastopt._intake import Call
from fastopt_kernels.arrays import to_host
from fastopt_kernels.interface.statistics import STATISTICS


class GradientStats(NamedTuple):
    """What `gradient_stats` measures. Every variance is that of one sample, not of their mean.

    Attributes:
        mean: The samples' mean, shaped like one of them.
        variance: Each component's variance, shaped likewise.
        mean_variance: The mean of `variance`.
        norm_variance: The variance of the samples' Euclidean norms. It is blind to direction.
    """

    mean: Any
    variance: Any
    mean_variance: float
    norm_variance: float


def gradient_stats(samples: Any) -> GradientStats:
    """Measure k gradient samples in one pass over them.

    Sums are taken in float64 and about the mean. Variances divide by k - 1, so a single sample
    gives NaN: its variance is unknown, not zero. A component with a sample that is not finite has
    no finite statistic. Samples that are not floats in C order are copied first.

    Args:
        samples: An array of shape (k, ...), with one sample in each row.

    Example:
        >>> import fastopt
        >>> stats = fastopt.gradient_stats([[3.0, 4.0], [-3.0, 4.0]])
        >>> stats.mean, stats.variance
        (array([0., 4.]), array([18.,  0.]))
        >>> stats.mean_variance, stats.norm_variance
        (9.0, 0.0)
    """
    with Call(samples=samples) as call:
        samples = call.read("samples", samples)
        if samples.ndim == 0 or len(samples) == 0:
            raise ValueError(f"samples has shape {samples.shape}; it must have at least one row")
        shape = samples.shape[1:]
        rows = samples.reshape(len(samples), math.prod(shape))
        mean, variance, summary = call.kernels(STATISTICS).gradient_stats(rows)
        return GradientStats(
            call.result(mean.reshape(shape)),
            call.result(variance.reshape(shape)),
            *to_host(summary).tolist(),
        )
