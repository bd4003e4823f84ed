"""Comparing estimators along Adam's paths."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fastopt import _checks
from fastopt._progress import progress_bar
from fastopt._state.checkpoint import Checkpoint
from fastopt._workers import open_pool
from fastopt._workers.errors import SamplingError
from fastopt.first_order.adam import EpsMode
from fastopt.first_order.optimizer import Schedule
from fastopt.stochastic.settings import Settings
from fastopt.stochastic.space import Space
from fastopt.stochastic.streams import derive_seed
from fastopt.studies.inference.summary import issue_warnings
from fastopt.studies.plan import Estimators, Plan, Reference
from fastopt.studies.result import Study
from fastopt.studies.resuming import SavedStudy
from fastopt.studies.rounds import Callback, Rounds, shares_samples
from fastopt.studies.trajectory import Course, PathWorker, Route, summarise_paths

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
    progress: bool | None = None,
    callback: Callback | None = None,
    record_every: int | None = None,
    trajectory_every: int | None = None,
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
    space, x = Space.of("x0", x0)
    plan = Plan(
        estimators, space, reference=reference, baseline=baseline, batched=batched, label=label
    )
    steps = _checks.count("steps", steps)
    replicates = _checks.count("replicates", replicates)
    if n_variance_samples is None and _checks.count("n_samples", n_samples) == 1:
        n_variance_samples = _VARIANCE_SAMPLES
    adam = Settings(
        lr=lr,
        betas=betas,
        eps=eps,
        eps_mode=eps_mode,
        maximize=maximize,
        n_samples=n_samples,
        n_variance_samples=n_variance_samples,
        trajectory_every=trajectory_every,
        keep_samples=keep_samples,
    )
    if record_every is not None:
        record_every = _checks.count("record_every", record_every)
    course = Course(
        plan,
        x,
        adam,
        steps,
        drive=None if drive is None else plan.name("drive", drive),
        objective=None if objective is None else _checks.function("objective", objective),
        record_every=record_every or -(-steps // _CURVE_POINTS),
    )
    workers = plan.usable_workers(workers)
    if callback is not None:
        _checks.function("callback", callback)
    if progress is not None:
        _checks.flag("progress", progress)
    file = Checkpoint(checkpoint, kind="studies.compare")
    seed = file.seed(seed)
    settings = _settings(course, replicates, seed)
    saved = SavedStudy(file, plan, settings, x, free=("steps", "record_every"))
    if saved.progress is not None:
        spacing = saved.progress.count("record_every", at_least=1)
        if record_every not in (None, spacing):
            raise saved.refusal(f"record_every was {spacing} and is now {record_every}")
        course = replace(course, record_every=spacing)
    return issue_warnings(_run(course, replicates, seed, saved, workers, progress, callback))


def _run(
    course: Course,
    replicates: int,
    seed: int,
    saved: SavedStudy,
    workers: Any,
    progress: bool | None,
    callback: Callback | None,
) -> Study:
    plan, settings = course.plan, _settings(course, replicates, seed)
    routes = [
        Route(driver, replicate, derive_seed(seed, replicate) if replicate else seed)
        for replicate in range(replicates)
        for driver in (plan.names if course.drive is None else [course.drive])
    ]
    most = course.adam.n_draws if shares_samples(course, routes) else len(routes)
    with plan.space.entered():
        # A mistake in either shows now, before workers start.
        plan.exact_gradient(course.x0)
        course.objective_at(course.x0)
        rounds = Rounds(course, routes, saved)
        total, done = course.steps * len(routes), rounds.step * len(routes)
        try:
            with (
                open_pool(workers, PathWorker(course), most=most) as pool,
                progress_bar(progress, total=total, label="Study", done=done) as bar,
            ):
                saved.require_same_functions(pool)
                rounds.finish(pool, callback, bar)
        except (SamplingError, KeyboardInterrupt) as error:
            error.partial = None  # type: ignore[union-attr]
            if rounds.step:
                # The fault that ended the study may spoil its summary too, and must not be hidden.
                with contextlib.suppress(SamplingError, ValueError):
                    partial = summarise_paths(rounds.trajectories(), settings)
                    error.partial = partial  # type: ignore[union-attr]
            raise
        finally:
            rounds.save()
        return summarise_paths(rounds.trajectories(), settings, stopped=rounds.stopped)


def _settings(course: Course, replicates: int, seed: int) -> dict[str, Any]:
    adam = course.adam.as_dict()
    adam["beta1"], adam["beta2"] = adam.pop("betas")
    objective = None
    if course.objective is not None:
        name = getattr(course.objective, "__name__", "")
        objective = name if name.isidentifier() else "objective"
    return course.plan.settings(
        seed,
        steps=course.steps,
        replicates=replicates,
        drive=course.drive,
        **adam,
        objective=objective,
        record_every=course.record_every,
    )
