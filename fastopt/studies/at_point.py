"""Comparing estimators at one point."""

import os
from typing import Any

from fastopt import _checks
from fastopt._state.checkpoint import open_checkpoint
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.settings import checked_batch_size
from fastopt.stochastic.streams import resolve_seed
from fastopt.studies.inference.summary import issue_warnings
from fastopt.studies.plan import Estimators, Reference, StudyPlan
from fastopt.studies.point_job import PointJob, default_batch_size
from fastopt.studies.result import Study


def measure(
    estimators: Estimators,
    x: Any,
    *,
    n_samples: int,
    reference: Reference = None,
    baseline: str | None = None,
    seed: int | None = None,
    workers: Any = 1,
    batched: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    label: str | None = None,
) -> Study:
    """Measure gradient estimators at one point: their variances, bias and cost.

    Sample i of every estimator gets the same random stream, which makes ratios and differences far
    more precise than the variances themselves. Samples are reduced as they come, so memory does not
    grow with `n_samples`. All but the times are the same bits for any `workers`.

    Args:
        estimators: Functions by name. Each is called as `stochastic_adam` calls its `grad`, and
            may return named `Parts`.
        x: The point: an array, or a tree of arrays, whose leaves are then reported too.
        n_samples: How many samples to draw from each; at least 2.
        reference: What to test for bias against: a function of x that gives the exact gradient, or
            the name of an estimator that is known to be unbiased.
        baseline: The estimator that variances are divided by; by default, the first.
        seed: A whole number. By default a fresh one is chosen, and reported as `Study.seed`.
        workers: A count of processes, -1 for all cores, or a Dask `Client`.
        batched: Call each as `grad(x, rng, k)` for k rows at once. They may depend on each other.
        batch_size: The k of every call; rows beyond `n_samples` are dropped. By default it is from
            2 to 1,024, and small enough for 32 calls, or that of the checkpoint.
        progress: Whether to show a progress bar. By default, only on a terminal.
        checkpoint: A file that is saved as the study goes. If it exists, the study goes on from it,
            also to a larger `n_samples`.
        label: A name for the problem, for tables and exports.

    Warns:
        ReliabilityWarning: A few samples dominate a variance, or the bias test is inconclusive.

    Raises:
        SamplingError: An estimator raised or returned something unusable, or a worker died. Like
            any exception that ends a study, it has the study so far, or None, as its `partial`.

    Example:
        >>> from fastopt import studies
        >>> problem = studies.OneJump()
        >>> result = studies.measure(problem.batched_estimators, [0.0], n_samples=100_000,
        ...                          reference=problem.gradient, batched=True, seed=0)
        >>> variance = result["score"].mean_variance
        >>> variance.low < 76.747 < variance.high
        True
        >>> [name for name in result if result[name].bias_verdict == "biased"]
        ['reparam']
    """
    layout, x = Layout.of("x", x)
    plan = StudyPlan(
        estimators, layout, reference=reference, baseline=baseline, batched=batched, label=label
    )
    n_samples = _checks.count("n_samples", n_samples, at_least=2)
    batch_size = checked_batch_size(batch_size, batched)
    workers = layout.usable_workers(workers)
    with open_checkpoint(checkpoint, "studies.measure") as file, layout.entered():
        seed = resolve_seed(seed, file)
        if batched and batch_size is None:
            resuming = file.saved("kind") is not None
            default = default_batch_size(plan, n_samples)
            batch_size = file.saved("settings", "batch_size") if resuming else default
        job = PointJob(plan, x, n_samples, batch_size, seed, file)
        return issue_warnings(job.run(workers, progress))
