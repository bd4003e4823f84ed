"""Comparing estimators along Adam's paths."""

import os
from collections.abc import Callable
from typing import Any

from fastopt import _checks
from fastopt._state.checkpoint import open_checkpoint
from fastopt.first_order.adam import EpsMode
from fastopt.first_order.optimizer import Schedule
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.settings import AdamSettings, TrajectoryEvery
from fastopt.stochastic.streams import resolve_seed
from fastopt.studies.inference.summary import issue_warnings
from fastopt.studies.measured_path import PathPlan
from fastopt.studies.path_job import Callback, PathJob
from fastopt.studies.plan import Estimators, Reference, StudyPlan
from fastopt.studies.result import Study

_CURVE_POINTS = 50
_VARIANCE_SAMPLES = 16


def compare(
    estimators: Estimators,
    x0: Any,
    steps: int,
    *,
    drive: str | None = None,
    replicates: int = 8,
    reference: Reference = None,
    baseline: str | None = None,
    objective: Callable[[Any], Any] | None = None,
    lr: Schedule = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    eps_mode: EpsMode = "corrected",
    maximize: bool = False,
    n_samples: int = 1,
    n_variance_samples: int | None = None,
    seed: int | None = None,
    workers: Any = 1,
    batched: bool = False,
    batch_size: int | None = None,
    progress: bool | None = None,
    callback: Callback | None = None,
    record_every: int | None = None,
    trajectory_every: TrajectoryEvery = None,
    keep_samples: bool = False,
    checkpoint: str | os.PathLike[str] | None = None,
    label: str | None = None,
) -> Study:
    """Run Adam with gradient estimators, and compare their variances, bias and cost on the way.

    Each variance is averaged over the steps and the replicates. Every path is exactly the one that
    `stochastic_adam` takes with that estimator and the seed in `result[name].runs`, whatever is
    measured along it; the first replicate has the study's own seed. Arguments that are not listed
    here are those of `measure` and `stochastic_adam`.

    Args:
        drive: The estimator whose steps are taken, while all are measured at its points on shared
            streams. With None each takes its own path, so a ratio also reflects where they go.
        replicates: How many independent times to run. Intervals come from their spread. With one,
            they come from the spread between steps, and hold for that path alone.
        objective: A function of x that gives a number, to report and plot.
        n_variance_samples: By default the step's own samples, or 16 if a step takes only one.
        workers: They take whole paths, batched or not. A single unbatched path shares out its
            samples instead.
        batch_size: As in `stochastic_adam`. A batched step's driving calls are made at least twice,
            to measure `step_variance`.
        callback: Called in this process for each step of each path, in order of steps, with an
            object that has `step`, `x`, `estimator` and `replicate`. If it raises `StopIteration`,
            the study ends with every path at that step.
        record_every: How many steps each point of the curves sums up. By default there are up to
            50 points, or the checkpoint's spacing is kept.

    Example:
        >>> from fastopt import studies
        >>> problem = studies.OneJump()
        >>> result = studies.compare(problem.batched_estimators, problem.x0, 100, lr=0.1,
        ...                          maximize=True, objective=problem.elbo, batched=True, seed=0)
        >>> result["reparam"].mean_variance_ratio.high < 0.1
        True
        >>> result["reparam"].objective.high < result["boundary"].objective.low
        True
    """
    layout, x = Layout.of("x0", x0)
    study = StudyPlan(
        estimators, layout, reference=reference, baseline=baseline, batched=batched, label=label
    )
    steps = _checks.count("steps", steps)
    replicates = _checks.count("replicates", replicates)
    if n_variance_samples is None and _checks.count("n_samples", n_samples) == 1:
        n_variance_samples = _VARIANCE_SAMPLES
    adam = AdamSettings(layout, locals())
    if record_every is not None:
        record_every = _checks.count("record_every", record_every)
    if drive is not None:
        study.name("drive", drive)
    if objective is not None:
        _checks.function("objective", objective)
    if callback is not None:
        _checks.function("callback", callback)
    workers = layout.usable_workers(workers)
    with open_checkpoint(checkpoint, "studies.compare") as file, layout.entered():
        seed = resolve_seed(seed, file)
        record_every = record_every or file.saved("state", "progress", "record_every")
        record_every = _checks.count("record_every", record_every or -(-steps // _CURVE_POINTS))
        plan = PathPlan(study, x, adam, steps, drive, objective, record_every)
        # A mistake in either shows now, before workers start.
        study.exact_gradient(x)
        plan.objective_at(x)
        job = PathJob(plan, _settings(plan, replicates, seed), callback, file)
        return issue_warnings(job.run(workers, progress))


def _settings(plan: PathPlan, replicates: int, seed: int) -> dict[str, Any]:
    adam = plan.adam.as_dict()
    adam["beta1"], adam["beta2"] = adam.pop("betas")
    objective = None
    if plan.objective is not None:
        name = getattr(plan.objective, "__name__", "")
        objective = name if name.isidentifier() else "objective"
    return plan.study.settings(
        seed,
        steps=plan.steps,
        replicates=replicates,
        drive=plan.drive,
        **adam,
        objective=objective,
        record_every=plan.record_every,
    )
