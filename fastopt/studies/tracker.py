"""Measuring estimators at points of the user's own choosing."""

import copy
import math
import numbers
import os
from typing import Any, NamedTuple, Self

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._state.checkpoint import Checkpoint, open_checkpoint
from fastopt._state.fields import SavedFields
from fastopt._workers import KeptProcesses, check_workers
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.samples import require_same_parts
from fastopt.stochastic.settings import checked_batch_size
from fastopt.stochastic.streams import resolve_seed
from fastopt.studies.inference.path_sums import PathSums
from fastopt.studies.inference.summary import issue_warnings, summarise
from fastopt.studies.inference.tracked import TrackedSums
from fastopt.studies.plan import Estimators, Reference, StudyPlan
from fastopt.studies.point_job import PointJob, default_batch_size
from fastopt.studies.result import Study
from fastopt.studies.study_job import binding_settings
from fastopt_kernels.arrays import Array

_KIND = "studies.Tracker"
_ROUNDING = 1e-3  # How far a variance may move when its samples are drawn again on another machine.


class _Records(NamedTuple):
    """All that was recorded.

    Attributes:
        latest: The step of the latest call. A checkpoint's `steps` may run ahead of it.
        x: The point of that call.
    """

    plan: StudyPlan
    settings: dict[str, Any]
    steps: list[float]
    sums: dict[str, TrackedSums]
    latest: float
    x: Array


class Tracker:
    """Measures gradient estimators inside your own loop, at the points that you record.

    Each record is a `measure` on random streams of its own. The result averages over the records,
    and has a curve with a band for each variance, the noise scale and the size of the bias. Memory
    does not grow with the number of records, but for those curves. The arguments are those of
    `measure`.

    Args:
        workers: They get the estimators as they are at each record. Processes are kept between
            records, until `close`, the end of a `with` block, or the end of the tracker's life.
        checkpoint: A file that is saved after each record. If it exists, its records are kept. A
            step that it holds may be recorded again, as by a loop that resumed from an earlier
            step, and must then give the same variances.

    Example:
        >>> from fastopt import studies
        >>> def grad(x, rng):
        ...     return x + x * rng.standard_normal(2)
        >>> tracker = studies.Tracker({"noisy": grad}, n_samples=500, seed=0)
        >>> for step, x in [(0, [3.0, 3.0]), (10, [2.0, 2.0]), (25, [1.0, 1.0])]:
        ...     now = tracker.record(step, x)
        >>> curve = tracker.result()["noisy"].curves["mean_variance"]
        >>> curve.steps, (curve.value**0.5).round()
        (array([ 0, 10, 25]), array([3., 2., 1.]))
    """

    def __init__(
        self,
        estimators: Estimators,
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
    ) -> None:
        # Mistakes show now, on a stand-in for the points, whose layout the first record gives.
        self._unplaced = StudyPlan(
            estimators,
            Layout("x", [0.0]),
            reference=reference,
            baseline=baseline,
            batched=batched,
            label=label,
        )
        self._n_samples = _checks.count("n_samples", n_samples, at_least=2)
        self._batch_size = checked_batch_size(batch_size, batched)
        self._seed = None if seed is None else resolve_seed(seed)
        self._workers = check_workers(workers)
        self._processes = KeptProcesses()
        self._progress = None if progress is None else _checks.flag("progress", progress)
        with open_checkpoint(checkpoint, _KIND) as file:
            self._path = file.path
        self._records: _Records | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End any worker processes. The records stay, and a further one starts new processes."""
        self._processes.close()

    def record(self, step: float, x: Any) -> Study:
        """Measure at x, and return the study of that point alone. If this raises, nothing is kept.

        Args:
            step: What to plot against, such as a step or a temperature. It must increase.
            x: An array or a tree, like that of the first record. It is not changed.
        """
        _checks.number("step", step)
        step = int(step) if isinstance(step, numbers.Integral) else float(step)
        before = self._whole_records()
        if before is None:
            layout, x = Layout.of("x", x)
            plan = self._unplaced.with_layout(layout)
        elif step <= before.latest:
            raise ValueError(f"step is {step}; it must be above the latest, {before.latest}")
        else:
            plan, x = before.plan, before.plan.layout.point("x", x)
        with open_checkpoint(self._path, _KIND) as file, plan.layout.entered():
            settings = self._settings(plan, file) if before is None else before.settings
            steps, sums = ([], {}) if before is None else (before.steps, before.sums)
            if saved := file.resume(plan.binding(None) | binding_settings(settings)):
                steps, sums = _loaded(saved, plan)
            elif file.path:  # Should saving fail, the sums must be as they were.
                sums = copy.deepcopy(sums)
            if steps and step <= steps[-1] and step not in steps:
                raise file.refusal(f"it has reached step {steps[-1]} without a record at {step}")
            index = steps.index(step) if step in steps else len(steps)
            rows, seed, unsaved = settings["batch_size"], settings["seed"], Checkpoint(None, _KIND)
            job = PointJob(plan, x, self._n_samples, rows, seed, unsaved, step=index)
            workers = plan.layout.usable_workers(self._workers)
            study = job.run(workers, self._progress, self._processes)
            with uninterrupted():  # The sums are too large to copy.
                if index < len(steps):
                    _require_as_saved(file, study, sums, index, step)
                else:
                    steps, sums = [*steps, step], _with_record(sums, job, study)
                    file.save(lambda: _state(steps, sums))
                self._records = _Records(plan, settings, steps, sums, step, x)
        return study

    def result(self) -> Study:
        """The study of all the records so far. More may follow.

        Warns:
            ReliabilityWarning: A few samples dominate a variance, or the bias test is inconclusive.
        """
        if (records := self._whole_records()) is None:
            raise ValueError("the tracker has no records; call record(step, x) first")
        plan, settings, steps, sums, _, x = records
        findings = {name: each.findings(steps) for name, each in sums.items()}
        with plan.layout.entered():
            settings = settings | {"records": len(steps)}
            study = summarise(findings, settings, plan.layout, lambda: plan.term_size(x))
        return issue_warnings(study)

    def _settings(self, plan: StudyPlan, file: Checkpoint) -> dict[str, Any]:
        seed, rows = resolve_seed(self._seed, file), self._batch_size
        if plan.batched and rows is None:
            rows = default_batch_size(plan, self._n_samples)
        return plan.settings(seed, n_samples=self._n_samples, batch_size=rows)

    def _whole_records(self) -> _Records | None:
        records = self._records
        if records and any(len(s.lengths) != len(records.steps) for s in records.sums.values()):
            raise RuntimeError("memory ran out while a record was added, which spoilt the sums")
        return records


def _with_record(
    sums: dict[str, TrackedSums], job: PointJob, study: Study
) -> dict[str, TrackedSums]:
    """The same sums with a finished job added, or new ones if there are none."""
    layout = job.plan.layout
    sums = sums or {name: TrackedSums(PathSums(layout, job.sums[name].parts)) for name in study}
    for name, each in sums.items():
        require_same_parts(each.pooled.parts, job.sums[name].parts)
    for name, each in sums.items():
        each.add(job.findings[name], study[name])
    return sums


def _require_as_saved(
    file: Checkpoint, study: Study, sums: dict[str, TrackedSums], index: int, step: float
) -> None:
    for name, each in sums.items():
        saved, now = each.curves["mean_variance"][index], study[name].mean_variance
        if not math.isclose(saved.value, now.value, rel_tol=_ROUNDING):
            raise file.refusal(
                f"at step {step} estimator {name!r} now has another variance, so it or x differs"
            )


def _state(steps: list[float], sums: dict[str, TrackedSums]) -> dict[str, Any]:
    return {"steps": steps, "tallies": {name: each.state_dict() for name, each in sums.items()}}


def _loaded(saved: SavedFields, plan: StudyPlan) -> tuple[list[float], dict[str, TrackedSums]]:
    steps, tallies = list(saved["steps"]), saved.section("tallies")
    return steps, {
        name: TrackedSums.from_state(tallies.section(name), plan.layout, len(steps))
        for name in plan.names
    }
