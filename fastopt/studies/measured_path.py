"""One Adam path of a study with what is measured along it, advanced by whichever worker is free."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt import _checks
from fastopt._state.fields import SavedFields
from fastopt._workers.errors import SamplingError
from fastopt.stochastic.drawing import Drawer, Draws, Request
from fastopt.stochastic.path import AdamPath
from fastopt.stochastic.settings import AdamSettings
from fastopt.stochastic.witnesses import Witnesses
from fastopt.studies.batch import Batch, Grouping
from fastopt.studies.inference.path_sums import PathSums
from fastopt.studies.inference.paths import Replicate
from fastopt.studies.plan import ESTIMATOR_LABEL, StudyPlan
from fastopt_kernels.arrays import Array, ieee_silently

# A lone row mostly varies as the measured rows do, though not if those share a baseline. To repeat
# it at every step would cost a third more time.
_STEPS_PER_SINGLE_REPEAT = 4


@dataclass(frozen=True)
class PathPlan:
    """What all the paths of a study share. The arguments are those of `compare`."""

    study: StudyPlan
    x0: Array
    adam: AdamSettings
    steps: int
    drive: str | None
    objective: Callable[[Any], Any] | None
    record_every: int

    def calls_at(self, step: int) -> tuple[tuple[int, ...], Grouping | None]:
        """A step's cuts, and the groups that are drawn as its driving rows are.

        Rows of one call may depend on each other, so only such repeats show how a step varies.
        """
        adam = self.adam
        cuts, driving, count = adam.cuts, adam.n_samples, adam.n_draws
        if not adam.batched:
            return cuts, None
        starts: Sequence[int] = ()
        if count == 2 * driving or (adam.batch_size and count > 2 * driving):
            starts = range(0, count - driving + 1, driving)
        elif driving > 1 or step % _STEPS_PER_SINGLE_REPEAT == 1:
            cuts += tuple(count + cut for cut in cuts if 0 < cut <= driving)
            starts = (0, count)
        middle = cuts[(len(cuts) - 1) // 2]
        return cuts, Grouping(starts, driving, middle)

    def objective_at(self, x: Array) -> float:
        if self.objective is None:
            return np.nan
        value = self.study.evaluate("objective", self.objective, x)
        return _checks.number("the result of objective", value, finite=False)


class MeasuredPath:
    """An Adam path, and the sums of the estimators that are measured along it.

    Like its `AdamPath`, it holds only numbers, and the plan comes with each call.

    Attributes:
        driver: The estimator whose steps are taken.
        sums: By name. They appear with the first step, which shows what parts there are.
        window_sums: By name, both variances summed over each window of `record_every` steps.
        objectives: The objective at the end of each whole window.
        objective_x: Where the latest of those was taken, so that a resumed study can check it.
        witnesses: None unless this path vouches for its estimators in a checkpoint.
    """

    def __init__(self, plan: PathPlan, driver: str, replicate: int, seed: int) -> None:
        self.driver, self.replicate = driver, replicate
        self.measured = (driver,) if plan.drive is None else plan.study.names
        wanted = (*self.measured, plan.study.reference)
        self.drawn = tuple(name for name in plan.study.names if name in wanted)
        self.adam = AdamPath(plan.adam, plan.x0, seed)
        windows = -(-plan.steps // plan.record_every)
        self.sums: dict[str, PathSums] = {}
        self.window_sums = {name: np.zeros((windows, 2)) for name in self.measured}
        self.objectives = np.full(windows, np.nan)
        self.objective_x: Array | None = None
        self.witnesses: Witnesses | None = None

    def copy(self) -> MeasuredPath:
        """A path that can go on without changing this one."""
        other = copy.copy(self)
        other.adam, other.objectives = self.adam.copy(), self.objectives.copy()
        other.sums, other.window_sums = copy.deepcopy((self.sums, self.window_sums))
        other.witnesses = self.witnesses and self.witnesses.copy()
        return other

    def advance(self, plan: PathPlan, draw: Callable[[Request], Draws]) -> None:
        """Take a step. If this raises, the path is spoilt."""
        x, step, settings = self.adam.x, self.adam.step + 1, plan.adam
        cuts, grouping = plan.calls_at(step)
        request = Request(self.drawn, self.adam.seed, x, step, cuts, (self.driver, self.replicate))
        draws, exact = draw(request), plan.study.exact_gradient(x)
        self._measure(plan, draws, grouping, exact)
        self.adam.advance(settings, draws[self.driver].samples.first(settings.n_draws))
        if plan.objective is not None and step % plan.record_every == 0:
            self.objectives[step // plan.record_every - 1] = plan.objective_at(self.adam.x)
            self.objective_x = self.adam.x
        if self.witnesses is not None:
            drawn = {name: each.samples for name, each in draws.items()}
            self.witnesses.add(request, drawn, settings.batched, exact)

    def findings(self, plan: PathPlan, name: str, *, stopped: bool, lean: bool) -> Replicate:
        """What this path found for one of the estimators that it measures."""
        begun, run, objectives = self._windows_begun(plan), None, None
        if name == self.driver:
            run = self.adam.run(plan.adam, stopped=stopped, lean=lean)
            if plan.objective is not None:
                objectives = np.append(plan.objective_at(plan.x0), self.objectives[:begun])
                if self.adam.step % plan.record_every:
                    objectives[-1] = plan.objective_at(self.adam.x)
        return Replicate(self.sums[name], self.window_sums[name][:begun], run, objectives)

    def state_dict(self, plan: PathPlan) -> dict[str, Any]:
        begun = self._windows_begun(plan)
        return {
            "walk": self.adam.state_dict(plan.adam),
            "tallies": {name: sums.state_dict() for name, sums in self.sums.items()},
            "window_sums": {name: sums[:begun] for name, sums in self.window_sums.items()},
            "objectives": self.objectives[:begun],
            "objective_x": self.objective_x,
        }

    def load(self, plan: PathPlan, saved: SavedFields) -> None:
        self.adam.load(plan.adam, saved)
        layout, begun = plan.study.layout, self._windows_begun(plan)
        for name, sums in self.window_sums.items():
            self.sums[name] = PathSums.from_state(saved.section("tallies").section(name), layout)
            sums[:begun] = saved.section("window_sums").array(name, shape=(begun, 2))
        self.objectives[:begun] = saved.array("objectives", shape=(begun,))
        if saved["objective_x"] is not None:
            point = saved.array("objective_x", shape=(layout.size,), dtype=layout.dtype)
            self.objective_x = layout.xp.asarray(point)

    def _windows_begun(self, plan: PathPlan) -> int:
        """A state holds only these, so that it also fits a study with more steps."""
        return -(-self.adam.step // plan.record_every)

    @ieee_silently
    def _measure(
        self, plan: PathPlan, draws: Draws, grouping: Grouping | None, exact: Array | None
    ) -> None:
        study, step, count = plan.study, self.adam.step + 1, plan.adam.n_variance_samples
        batches = {name: Batch.of(draw, count, grouping) for name, draw in draws.items()}
        for name in self.measured:
            if name not in self.sums:
                self.sums[name] = PathSums(study.layout, list(batches[name].samples.parts))
            reference = study.reference_for(name, batches)
            variances = self.sums[name].add(batches[name], exact, reference, step)
            self.window_sums[name][(step - 1) // plan.record_every] += variances[:2]


class Advanced(NamedTuple):
    """A path that has gone further, with the point after each new step if those were asked for."""

    path: MeasuredPath
    points: list[Array]


class PathDrawer(Drawer):
    """A worker's task in `compare`, which can take whole paths further too."""

    def __init__(self, plan: PathPlan) -> None:
        study = plan.study
        super().__init__(study.estimators, study.layout, study.batched, ESTIMATOR_LABEL)
        self._plan = plan

    def advance(
        self,
        path: MeasuredPath,
        until: int,
        keep_points: bool,
        draw: Callable[[Request], Draws] | None = None,
    ) -> Advanced:
        """Take a copy of a path on to a step, on this drawer's samples unless `draw` is given."""
        path, points = path.copy(), []
        for step in range(path.adam.step + 1, until + 1):
            try:
                path.advance(self._plan, draw or self.draw)
            except SamplingError as error:
                error.step = step
                error.args = (f"{error.args[0]} (replicate {path.replicate} of {path.driver!r})",)
                raise
            except (TypeError, ValueError) as error:
                raise SamplingError(str(error), step=step) from error
            if keep_points:
                points.append(path.adam.x.copy())
        return Advanced(path, points)
