"""Taking all the paths of a study forward together, in rounds.

After each round every path is at the same step, so that is where a study is saved, stopped or
reported in part. The numbers do not depend on where the rounds end, which leaves that to the clock.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from time import monotonic
from typing import Any

from fastopt._state.checkpoint import Checkpoint
from fastopt._state.fields import SavedFields
from fastopt._workers import Pool
from fastopt.stochastic.drawing import Draws, Request, draw_on
from fastopt.stochastic.streams import derive_seed
from fastopt.stochastic.witnesses import Witnesses
from fastopt.studies.inference.paths import findings_along_paths
from fastopt.studies.inference.summary import summarise
from fastopt.studies.measured_path import Advanced, MeasuredPath, PathDrawer, PathPlan
from fastopt.studies.result import Study
from fastopt.studies.study_job import StudyJob

_ROUND_SECONDS = 0.25  # For each path.
# A path's records grow with its steps and travel in each round, so later rounds last longer.
_SECONDS_PER_PAST_STEP = 2e-5
_CALLBACK_BYTES = 1 << 26  # The most that a round's points take while they wait for the callback.


@dataclass(frozen=True)
class StudyState:
    """What a callback is told: the point after a step of one path, as a copy."""

    step: int
    x: Any
    estimator: str
    replicate: int


Callback = Callable[[StudyState], object]


class PathJob(StudyJob):
    """The paths of a study, all at one step. They are replaced, never changed."""

    label = "Study"

    def __init__(
        self,
        plan: PathPlan,
        settings: dict[str, Any],
        callback: Callback | None,
        checkpoint: Checkpoint,
    ) -> None:
        self.plan, self._path_plan, self._settings = plan.study, plan, settings
        self._callback, self._stopped, self._drawer = callback, False, PathDrawer(plan)
        seed, adam = settings["seed"], plan.adam
        self._paths = [
            MeasuredPath(
                plan, driver, replicate, derive_seed(seed, replicate) if replicate else seed
            )
            for replicate in range(settings["replicates"])
            for driver in (plan.study.names if plan.drive is None else [plan.drive])
        ]
        # With only one path to give them, workers share each step's samples.
        self._shares_samples = len(self._paths) == 1 and not adam.batched
        self.total = plan.steps
        self.most_workers = adam.n_draws if self._shares_samples else len(self._paths)
        first = Request(plan.study.names, seed, plan.x0, 1, plan.calls_at(1)[0])
        measures_more = len(self._paths) > 1 or first.cuts[-1] > adam.n_samples
        super().__init__(self._drawer, checkpoint, first, adam.n_samples if measures_more else None)

        vouching = [path for path in self._paths if path.replicate == 0 and checkpoint.path]
        witnesses = [Witnesses(seed) for _ in vouching]
        if saved := self.resume(settings, plan.x0, free=("steps", "record_every")):
            progress, witnesses = saved
            self._load(progress)
        for path, group in zip(vouching, witnesses, strict=True):
            path.witnesses = group

    @property
    def done(self) -> int:
        return self._paths[0].adam.step

    def witnesses(self) -> list[Witnesses]:
        return [path.witnesses for path in self._paths if path.witnesses is not None]

    def check_results(self, pool: Pool) -> None:
        plan = self._path_plan
        for path in self._paths:
            if path.replicate == 0 and path.objective_x is not None:
                saved = path.objectives[self.done // plan.record_every - 1]
                objective = partial(plan.objective_at, path.objective_x)
                self.resume_check.check_result("objective", saved, objective)
        super().check_results(pool)

    def work(self, pool: Pool) -> Iterator[None]:
        stride, longest = 1, self._longest_stride()
        while self.done < self.total and not self._stopped:
            began, until = monotonic(), min(self.done + stride, self.total)
            advanced = self._round(pool, until, keep_points=self._callback is not None)
            seconds = (monotonic() - began) / -(-len(self._paths) // pool.size)
            stop = None if self._callback is None else self._report(advanced, self._callback)
            if stop is not None and stop < until:
                # The paths ran on past the stop. Their streams make it easy to go there again.
                advanced = self._round(pool, stop, keep_points=False)
            self._paths, self._stopped = [each.path for each in advanced], stop is not None
            yield
            wanted = _ROUND_SECONDS + _SECONDS_PER_PAST_STEP * until
            stride = max(1, min(round(stride * wanted / max(seconds, wanted / 2)), longest))

    def result(self, lean: bool = False) -> Study:
        plan, findings = self._path_plan, {}
        for name in self.plan.names:
            replicates = [
                path.findings(plan, name, stopped=self._stopped, lean=lean)
                for path in self._paths
                if name in path.measured
            ]
            findings[name] = findings_along_paths(replicates, self.done, plan.record_every)
        settings = {**self._settings, "steps": self.done}
        return summarise(findings, settings, self.plan.layout, lambda: self.plan.term_size(plan.x0))

    def saved_progress(self) -> dict[str, Any]:
        plan = self._path_plan
        paths = [path.state_dict(plan) for path in self._paths]
        return {"step": self.done, "record_every": plan.record_every, "paths": paths}

    def _load(self, saved: SavedFields) -> None:
        step, every = saved.count("step"), saved.count("record_every")
        if every != self._path_plan.record_every:
            now = self._path_plan.record_every
            raise self.checkpoint.refusal(f"record_every was {every} and is now {now}")
        if step > self.total:
            raise self.checkpoint.refusal(f"it is at step {step}, but steps is {self.total}")
        for path, state in zip(self._paths, saved.sections("paths", len(self._paths)), strict=True):
            path.load(self._path_plan, state)
            if path.adam.step != step:
                raise ValueError("the checkpoint is damaged: its paths are at different steps")

    def _longest_stride(self) -> int:
        if self._callback is None:
            return self.total
        if self.drawer.has_copies:  # A function's own state could not go back to an earlier stop.
            return 1
        return int(_CALLBACK_BYTES // (len(self._paths) * self._path_plan.x0.nbytes))

    def _round(self, pool: Pool, until: int, keep_points: bool) -> list[Advanced]:
        if self._shares_samples and pool.size > 1:

            def draw(request: Request) -> Draws:
                return next(draw_on(pool, [request], pool.size, batched=False))

            return [self._drawer.advance(self._paths[0], until, keep_points, draw)]
        orders = (methodcaller("advance", path, until, keep_points) for path in self._paths)
        return list(pool.map(orders))

    def _report(self, advanced: Sequence[Advanced], callback: Callback) -> int | None:
        """Tell the callback of each step of a round. Return the step at which it stops, if any."""
        by_step = zip(*(each.points for each in advanced), strict=True)
        for step, points in enumerate(by_step, start=self.done + 1):
            for path, x in zip(self._paths, points, strict=True):
                state = StudyState(step, self.plan.layout.export(x), path.driver, path.replicate)
                try:
                    callback(state)
                except StopIteration:
                    return step
        return None
