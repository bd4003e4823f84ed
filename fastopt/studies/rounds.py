"""Taking all the paths of a study forward together, in rounds.

After each round every path is at the same step, so that is where a study is saved, stopped or
reported in part. The numbers do not depend on where the rounds end, which leaves that to the clock.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from time import monotonic
from typing import Any, NamedTuple

from fastopt._workers import Pool
from fastopt.stochastic.parallel import RepeatWatch
from fastopt.studies.drawing import Batches, Request, join, watch_for_repeats
from fastopt.studies.resuming import SavedStudy, Witness
from fastopt.studies.trajectory import Course, Outcome, Route, State, Stretch, Trajectory, travel

_STRETCH_SECONDS = 0.25
# A path's state grows with its steps and travels with each stretch, so later ones last longer.
_SECONDS_PER_PAST_STEP = 2e-5


@dataclass(frozen=True)
class StudyState:
    """What a callback is told: the point after a step of one path, as a copy."""

    step: int
    x: Any
    estimator: str
    replicate: int


Callback = Callable[[StudyState], object]


class _Position(NamedTuple):
    step: int
    states: Sequence[State | None]
    witnesses: Sequence[Witness] = ()


class Rounds:
    """The paths of a study, all at one step."""

    def __init__(self, course: Course, routes: Sequence[Route], saved: SavedStudy) -> None:
        self._course, self._routes, self._saved = course, routes, saved
        self._position = _Position(0, [None] * len(routes))
        self._watch = RepeatWatch()
        self.stopped = False
        if saved.progress is not None:
            saved.progress.sections("paths", len(routes))
            self._position = _Position(saved.progress.count("step"), saved.progress["paths"])
        if self.step > course.steps:
            raise saved.refusal(f"it is at step {self.step}, but steps is {course.steps}")
        # Making them checks the settings and a saved state, before any worker is started.
        paths = self.trajectories()
        if any(path.walk.step != self.step for path in paths):
            raise ValueError("the checkpoint is damaged: its paths are at different steps")
        for path in paths:
            if path.route.replicate == 0 and path.objective_x is not None:
                before = path.objectives[self.step // course.record_every - 1]
                again = partial(course.objective_at, path.objective_x)
                saved.require_same("objective", before, again)

    @property
    def step(self) -> int:
        return self._position.step

    def trajectories(self) -> list[Trajectory]:
        pairs = zip(self._routes, self._position.states, strict=True)
        return [Trajectory(self._course, route, state) for route, state in pairs]

    def finish(self, pool: Pool, callback: Callback | None, bar: Callable[[int], object]) -> None:
        """Go on to the last step, or to the one after which the callback stops the study."""
        stride, steps = 1, self._course.steps
        while self.step < steps and not self.stopped:
            began, until = monotonic(), min(self.step + stride, steps)
            outcomes = self._round(pool, until, callback is not None, bar)
            seconds = (monotonic() - began) / -(-len(self._routes) // pool.size)
            stop = None if callback is None else self._report(outcomes, callback)
            self.stopped = stop is not None
            if stop is not None and stop < until:
                # The paths ran on past the stop. Their streams make it easy to go there again.
                until, outcomes = stop, self._round(pool, stop, False, lambda steps: None)
            pairs = zip(self._routes, outcomes, strict=True)
            witnesses = [outcome.witness for route, outcome in pairs if route.replicate == 0]
            self._position = _Position(until, [each.state for each in outcomes], witnesses)
            if self._saved.due():
                self.save()
            wanted = _STRETCH_SECONDS + _SECONDS_PER_PAST_STEP * until
            stride = max(1, round(stride * wanted / max(seconds, wanted / 2)))

    def save(self) -> None:
        """Write the checkpoint, unless no step was taken since it was read."""
        step, states, witnesses = self._position
        if witnesses:
            every = self._course.record_every
            self._saved.save({"step": step, "record_every": every, "paths": states}, witnesses)

    def _round(
        self, pool: Pool, until: int, keep_points: bool, bar: Callable[[int], object]
    ) -> list[Outcome]:
        pairs = zip(self._routes, self._position.states, strict=True)
        stretches = [Stretch(route, state, until, keep_points) for route, state in pairs]
        if shares_samples(self._course, self._routes) and pool.size > 1:
            answers: Any = [
                travel(self._course, stretches[0], lambda each: self._share(pool, each))
            ]
        else:
            answers = pool.map(stretches)
        outcomes = []
        for outcome in answers:
            outcomes.append(outcome)
            bar(until - self.step)
        return outcomes

    def _share(self, pool: Pool, request: Request) -> Batches:
        count = request.cuts[-1]
        shares = min(pool.size, count)
        spans = pairwise(count * share // shares for share in range(shares + 1))
        pieces = list(pool.map(request._replace(cuts=span) for span in spans))
        watch_for_repeats(self._watch, pieces)
        return join(pieces)

    def _report(self, outcomes: Sequence[Outcome], callback: Callback) -> int | None:
        """Tell the callback of each step of a round. Return the step at which it stops, if any."""
        space = self._course.plan.space
        by_step = zip(*(outcome.points for outcome in outcomes), strict=True)
        for step, points in enumerate(by_step, start=self.step + 1):
            for route, x in zip(self._routes, points, strict=True):
                try:
                    callback(StudyState(step, space.export(x), route.driver, route.replicate))
                except StopIteration:
                    return step
        return None


def shares_samples(course: Course, routes: Sequence[Route]) -> bool:
    """Whether workers share each step's samples, as there is only one path to give them."""
    return len(routes) == 1 and not course.plan.batched
