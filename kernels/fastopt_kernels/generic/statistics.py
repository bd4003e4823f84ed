"""Statistics of a batch of gradient samples."""

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.generic.sums import euclidean_norm


@ieee_silently
def gradient_stats(samples: Array) -> tuple[Array, Array, Array]:
    mean, variance = _mean_and_variance(samples.astype("float64"))
    _, norm_variance = _mean_and_variance(euclidean_norm(samples, axis=1))
    summary = namespace(samples).stack([variance.sum() / variance.size, norm_variance])
    return mean.astype(samples.dtype), variance.astype(samples.dtype), summary


def _mean_and_variance(rows: Array) -> tuple[Array, Array]:
    # Measuring from the first row keeps a large mean from rounding the spread away.
    offsets = rows - rows[0]
    mean_offset = offsets.mean(axis=0)
    deviations = offsets - mean_offset
    return rows[0] + mean_offset, (deviations / (len(rows) - 1) * deviations).sum(axis=0)
