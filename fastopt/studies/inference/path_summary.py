"""From the replicates' paths to a study's result."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastopt.studies.inference.intervals import (
    ENOUGH_ALONG_PATHS,
    Evidence,
    Interval,
    mean_interval,
    variance_interval,
)
from fastopt.studies.inference.summary import Findings, summarise
from fastopt.studies.result import Curve, Study
from fastopt.studies.trajectory import Trajectory
from fastopt_kernels.arrays import Array, ieee_silently


@ieee_silently
def summarise_paths(
    trajectories: Sequence[Trajectory], settings: Mapping[str, Any], *, stopped: bool = False
) -> Study:
    """The result of paths that are all at one step."""
    plan, steps = trajectories[0].course.plan, trajectories[0].walk.step
    findings, doubts = {}, []
    for name in plan.names:
        paths = [each for each in trajectories if name in each.measured]
        findings[name] = _findings(name, paths, stopped)
        if _repeats(name, paths):
            doubts.append(
                f"{name!r}: some replicates are identical, so the intervals are too narrow. Does "
                "it draw from a generator of its own, instead of its rng argument?"
            )
    return summarise(plan, findings, {**settings, "steps": steps}, doubts)


def _findings(name: str, paths: Sequence[Trajectory], stopped: bool) -> Findings:
    course, steps = paths[0].course, paths[0].walk.step
    tally = copy.deepcopy(paths[0].tallies[name])
    for path in paths[1:]:
        tally.merge(path.tallies[name])
    sums = np.array([path.tallies[name].bins.sum(axis=0) for path in paths])
    evidence = [
        tally.evidence(series, float(total / tally.count))
        for series, total in enumerate(sums.sum(axis=0))
    ]
    if len(paths) > 1:
        # Only whole replicates are independent of each other, as the steps of one share a path.
        counts = np.full(len(paths), tally.count / len(paths))
        evidence = [
            each._replace(units=units, counts=counts, enough=ENOUGH_ALONG_PATHS)
            for each, units in zip(evidence, sums.T, strict=True)
        ]

    ends = np.array([*range(course.record_every, steps, course.record_every), steps])
    extras: dict[str, Any] = {"curves": _variance_curves(name, paths, ends)}
    if paths[0].route.driver == name:
        extras["runs"] = tuple(path.walk.run(stopped=stopped) for path in paths)
        if course.objective is not None:
            intervals = [mean_interval(values) for values in _objectives(paths, len(ends)).T]
            extras["curves"]["objective"] = _curve(np.append(0, ends), intervals)
            extras["objective"] = intervals[-1]
    points = steps * len(paths)
    signal = float(tally.signal_sum) / points
    return Findings(tally, evidence, tally.variance_sum / points, signal, extras)


def _variance_curves(name: str, paths: Sequence[Trajectory], ends: Array) -> dict[str, Curve]:
    """Each variance, averaged over the steps since the point before."""
    per_step = paths[0].course.adam.n_variance_samples
    sums = np.array([path.window_sums[name][: len(ends)] for path in paths])
    curves = {}
    for series, quantity in enumerate(("mean_variance", "norm_variance")):
        intervals = []
        for units, width in zip(sums[:, :, series].T, np.diff(ends, prepend=0), strict=True):
            counts = np.full(len(paths), width * per_step)
            evidence = Evidence(float(units.mean() / width), units, counts, np.nan)
            intervals.append(variance_interval(evidence))
        curves[quantity] = _curve(ends.copy(), intervals)
    return curves


def _objectives(paths: Sequence[Trajectory], windows: int) -> Array:
    """For each path, the objective at the start and at the end of each window."""
    course = paths[0].course
    values = np.empty((len(paths), 1 + windows))
    values[:, 0] = course.objective_at(course.x0)
    for row, path in zip(values, paths, strict=True):
        row[1:] = path.objectives[:windows]
        if path.walk.step % course.record_every:
            row[-1] = course.objective_at(path.walk.x)
    return values


def _curve(steps: Array, intervals: Sequence[Interval]) -> Curve:
    return Curve(steps, *np.array(intervals).T.copy())


def _repeats(name: str, paths: Sequence[Trajectory]) -> bool:
    """Whether two replicates found the same variances, in a study too long for that to be luck."""
    tallies = [path.tallies[name] for path in paths]
    varied = [tally.bins.tobytes() for tally in tallies if len(np.unique(tally.bins[:, 0])) > 8]
    return len(set(varied)) < len(varied)
