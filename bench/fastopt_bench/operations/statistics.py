"""Statistics of a batch of gradient samples."""

from typing import Any, Literal

import numpy as np

import fastopt
from fastopt_bench.data import copy_to, normal
from fastopt_bench.limits import byte_limit
from fastopt_bench.registry import GENERIC, Case, Contest, Rival, Size, Sweep, Trial, operation
from fastopt_bench.targets import AtMost, ShareOfLimit, Speedup


@operation(
    Case(k=16, n=Size(100)),
    # The results take 16 MB, or up to 20 in huge pages. A copy of one sample would add 8.
    Case(Speedup(6, over="numpy"), AtMost("extra_bytes", 21e6), k=16, n=Size(1_000_000)),
    Case(ShareOfLimit(0.9), Speedup(3, over=GENERIC), k=16, n=Size(6_250_000), device="cuda"),
)
def gradient_stats(
    k: int, n: int, dtype: Literal["float32", "float64"] = "float64", device: str = "cpu"
) -> Contest:
    """Mean, variance and norm variance of k samples of n elements, by default in float64."""
    samples = normal((k, n), dtype, seed=0)

    def ours() -> Trial:
        array = copy_to(device, samples)

        def run() -> tuple[Any, ...]:
            stats = fastopt.gradient_stats(array)
            return stats.mean, stats.variance, stats.mean_variance, stats.norm_variance

        return Trial(run)

    def numpy(rows: Any = samples) -> tuple[Any, ...]:
        variance = rows.var(axis=0, ddof=1)
        norms = np.linalg.norm(rows, axis=1)
        return rows.mean(axis=0), variance, variance.mean(), norms.var(ddof=1)

    def pytorch() -> Trial:
        import torch

        tensor = torch.tensor(samples, device=device)

        def run() -> tuple[Any, ...]:
            variance, mean = torch.var_mean(tensor, dim=0)
            return mean, variance, variance.mean(), tensor.norm(dim=1).var()

        return Trial(run)

    host_rivals = [Rival("numpy", lambda: Trial(numpy))] if device == "cpu" else []
    return Contest(
        ours,
        rivals=[*host_rivals, Rival("torch", pytorch, needs=["torch"])],
        generic=True,
        limit=byte_limit(Sweep(n, reads=k, writes=2), dtype=dtype, device=device),
        exact=lambda: numpy(samples.astype("float64", copy=False)),
    )
