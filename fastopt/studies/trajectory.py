"""One Adam path with its measurements, advanced a stretch at a time by whichever worker is free."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt import _checks
from fastopt._state.fields import SavedFields
from fastopt._workers.errors import SamplingError
from fastopt.stochastic.settings import Settings
from fastopt.stochastic.walk import Walk
from fastopt.studies.drawing import Batches, Drawer, Request
from fastopt.studies.inference.paths import Replicate, findings_along_paths
from fastopt.studies.inference.summary import summarise
from fastopt.studies.inference.sums import PathSums
from fastopt.studies.plan import Plan
from fastopt.studies.result import Study
from fastopt.studies.resuming import Witness, witness
from fastopt_kernels.arrays import Array, ieee_silently

Draw = Callable[[Request], Batches]
State = Mapping[str, Any]


@dataclass(frozen=True)
class Course:
    """What all the paths of a study share. The arguments are those of `compare`."""

    plan: Plan
    x0: Array
    adam: Settings
    steps: int
    drive: str | None
    objective: Callable[[Any], Any] | None
    record_every: int

    def objective_at(self, x: Array) -> float:
        if self.objective is None:
            return np.nan
        value = self.plan.evaluate("objective", self.objective, x)
        return _checks.number("the result of objective", value, finite=False)


class Route(NamedTuple):
    """Which path: the estimator that drives it, and its replicate."""

    driver: str
    replicate: int
    seed: int


class Trajectory:
    """A walk, and the totals of the estimators that are measured along it.

    Attributes:
        tallies: By name. They appear with the first step, which shows what parts there are.
        window_sums: By name, both variances summed over each window of `record_every` steps.
        objectives: The objective at the end of each whole window.
        objective_x: Where the latest of those was taken, so that a resumed study can check it.
    """

    def __init__(self, course: Course, route: Route, state: State | None) -> None:
        self.course, self.route, plan = course, route, course.plan
        self.measured = (route.driver,) if course.drive is None else plan.names
        self._drawn = tuple(name for name in plan.names if name in (*self.measured, plan.reference))
        self.walk = Walk(plan.space, course.x0, course.adam, route.seed)
        windows = -(-course.steps // course.record_every)
        self.tallies: dict[str, PathSums] = {}
        self.window_sums = {name: np.zeros((windows, 2)) for name in self.measured}
        self.objectives = np.full(windows, np.nan)
        self.objective_x: Array | None = None
        if state is not None:
            self._load(SavedFields(state, name="the checkpoint's path"))

    def advance(self, draw: Draw) -> tuple[Request, Batches, Array | None]:
        """Take a step, and return what was drawn for it, with any exact gradient."""
        course, adam, plan = self.course, self.course.adam, self.course.plan
        x, step = self.walk.x, self.walk.step + 1
        # The driving rows get a call of their own, so the path does not depend on the others.
        apart = plan.batched and adam.n_draws > adam.n_samples
        cuts = (0, adam.n_samples, adam.n_draws) if apart else (0, adam.n_draws)
        request = Request(self._drawn, self.route.seed, x, step, cuts)
        batches, exact = draw(request), plan.exact_gradient(x)
        self._measure(batches, exact, step)
        self.walk.advance(batches[self.route.driver].samples)
        if course.objective is not None and step % course.record_every == 0:
            self.objectives[step // course.record_every - 1] = course.objective_at(self.walk.x)
            self.objective_x = self.walk.x
        return request, batches, exact

    def state_dict(self) -> dict[str, Any]:
        begun = self._windows_begun()
        return {
            "walk": self.walk.state_dict(),
            "tallies": {name: tally.state_dict() for name, tally in self.tallies.items()},
            "window_sums": {name: sums[:begun].copy() for name, sums in self.window_sums.items()},
            "objectives": self.objectives[:begun].copy(),
            "objective_x": None if self.objective_x is None else self.objective_x.copy(),
        }

    def replicate(self, name: str, stopped: bool) -> Replicate:
        """What this path found for one of the estimators that it measures."""
        course, begun = self.course, self._windows_begun()
        run, objectives = None, None
        if name == self.route.driver:
            run = self.walk.run(stopped=stopped)
            if course.objective is not None:
                objectives = np.append(course.objective_at(course.x0), self.objectives[:begun])
                if self.walk.step % course.record_every:
                    objectives[-1] = course.objective_at(self.walk.x)
        return Replicate(self.tallies[name], self.window_sums[name][:begun], run, objectives)

    def _windows_begun(self) -> int:
        """A state holds only these, so that it also fits a study with more steps."""
        return -(-self.walk.step // self.course.record_every)

    def _load(self, saved: SavedFields) -> None:
        self.walk.load_state_dict(saved["walk"])
        space, begun = self.course.plan.space, self._windows_begun()
        tallies, window_sums = saved.section("tallies"), saved.section("window_sums")
        for name, sums in self.window_sums.items():
            self.tallies[name] = PathSums.from_state(tallies.section(name), space.size)
            sums[:begun] = window_sums.array(name, shape=(begun, 2))
        self.objectives[:begun] = saved.array("objectives", shape=(begun,))
        if saved["objective_x"] is not None:
            point = saved.array("objective_x", shape=(space.size,), dtype=space.dtype)
            self.objective_x = space.xp.asarray(point)

    @ieee_silently
    def _measure(self, batches: Batches, exact: Array | None, step: int) -> None:
        plan, count = self.course.plan, self.course.adam.n_variance_samples
        on_host = {name: batch.on_host(count) for name, batch in batches.items()}
        reference = exact if plan.reference is None else on_host[plan.reference].samples.total
        for name in self.measured:
            batch = on_host[name]
            if name not in self.tallies:
                self.tallies[name] = PathSums(plan.space.size, list(batch.samples.parts))
            variances = self.tallies[name].add(
                batch, None if name == plan.reference else reference, step
            )
            self.window_sums[name][(step - 1) // self.course.record_every] += variances[:2]


def summarise_paths(
    paths: Sequence[Trajectory], settings: Mapping[str, Any], *, stopped: bool = False
) -> Study:
    """The result of paths that are all at one step."""
    course, steps = paths[0].course, paths[0].walk.step
    findings = {}
    for name in course.plan.names:
        replicates = [path.replicate(name, stopped) for path in paths if name in path.measured]
        findings[name] = findings_along_paths(replicates, steps, course.record_every)
    return summarise(findings, {**settings, "steps": steps}, course.plan.export)


class Stretch(NamedTuple):
    """An order to take a path from its state, or from the start, on to step `until`."""

    route: Route
    state: State | None
    until: int
    keep_points: bool


class Outcome(NamedTuple):
    """A path after a stretch, with the point after each step if those were asked for."""

    state: State
    witness: Witness
    points: list[Array]


class PathWorker:
    """The task that each worker holds. It takes paths further, or draws samples for one."""

    def __init__(self, course: Course) -> None:
        self._course = course
        self._drawer = Drawer(course.plan)

    def __call__(self, message: Stretch | Request) -> Outcome | Batches:
        if isinstance(message, Request):
            return self._drawer(message)
        return travel(self._course, message, self._drawer)


def travel(course: Course, stretch: Stretch, draw: Draw) -> Outcome:
    """Carry out a stretch. The state that it starts from is not changed."""
    route, points = stretch.route, []
    trajectory = Trajectory(course, route, stretch.state)
    for step in range(trajectory.walk.step + 1, stretch.until + 1):
        try:
            drawn = trajectory.advance(draw)
        except SamplingError as error:
            error.step = step
            error.args = (f"{error.args[0]} (replicate {route.replicate} of {route.driver!r})",)
            raise
        except (TypeError, ValueError) as error:
            raise SamplingError(str(error), step=step) from error
        if stretch.keep_points:
            points.append(trajectory.walk.x.copy())
    return Outcome(trajectory.state_dict(), witness(course.plan, *drawn), points)
