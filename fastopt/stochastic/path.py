"""The core of the sampling loop: measure a step's samples, move by Adam, and keep the record."""

from __future__ import annotations

import copy
import math
from array import array
from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt._workers.errors import SamplingError
from fastopt.stochastic.layout import stacked
from fastopt.stochastic.run import Run, SamplingState, Variances
from fastopt.stochastic.samples import Samples, all_finite, require_same_parts
from fastopt.stochastic.settings import AdamSettings
from fastopt_kernels.arrays import Array, to_host
from fastopt_kernels.interface.first_order import FIRST_ORDER
from fastopt_kernels.interface.statistics import STATISTICS


class AdamPath:
    """Adam's steps, each taken on samples that someone else has drawn.

    It holds only numbers, so that it can travel to a worker; the settings come with each call.

    A step is prepared on a copy of Adam's state and takes effect in one assignment. The records may
    run ahead of it, and are cut to length when read. So neither an error nor Ctrl-C can leave half
    a step behind.
    """

    def __init__(self, settings: AdamSettings, x: Array, seed: int) -> None:
        layout = settings.layout
        # Refuses settings that the dtype cannot hold.
        settings.rule.coefficients(0.0, 1, layout.dtype)
        adam = layout.xp.zeros((3, layout.size), layout.dtype)  # The point and the two moments.
        adam[0] = x
        self.seed = seed
        self._position: tuple[int, Array] = (0, adam)
        self._part_names: tuple[str, ...] = ()
        self._lrs = array("d")
        self._variances = array("d")  # For each step, both of the total and then of each part.
        self._points: dict[int, Array] = {0: x}  # By step.
        self._samples: list[Array] = []

    @property
    def step(self) -> int:
        """How many steps are finished."""
        return self._position[0]

    @property
    def x(self) -> Array:
        """The current point, flat. It is never written again, and must not be."""
        return self._position[1][0]

    def copy(self) -> AdamPath:
        """A path that can go on without changing this one. They share the arrays of the past."""
        other = copy.copy(self)
        other._lrs, other._variances = self._lrs[:], self._variances[:]
        other._points, other._samples = dict(self._points), list(self._samples)
        return other

    def advance(self, settings: AdamSettings, samples: Samples) -> None:
        """Take a step, on samples drawn at `x`. If this raises, the path can only be read."""
        finished, adam = self._position
        step, lr, layout = finished + 1, settings.lr_at(finished + 1), settings.layout
        if step == 1:
            self._part_names = tuple(samples.parts)
        elif samples.parts or self._part_names:
            require_same_parts(self._part_names, samples.parts)
        backend = layout.backend
        gradient, variances = self._measure(settings, samples, STATISTICS.on(backend))
        if settings.n_variance_samples > 1 and not math.isfinite(sum(variances)):
            samples.require_finite(layout, step)

        adam = adam.copy()
        coefficients = settings.rule.coefficients(lr, step, layout.dtype)
        x = adam[0]
        FIRST_ORDER.on(backend).step(coefficients, gradient, (x, adam[1], adam[2]))
        if not all_finite(adam):
            samples.require_finite(layout, step)
            largest = float(abs(samples.total[: settings.n_samples]).max())
            raise SamplingError(
                f"Adam's state would overflow {layout.dtype}, with gradients as large as "
                f"{largest:.3g} and lr {lr:g}; scale them down",
                step=step,
            )

        self._lrs.append(lr)
        self._variances.fromlist(variances)
        kept = settings.kept_steps(step)
        if step in kept:
            self._points[step] = x.copy()
        if settings.keep_samples:
            self._samples.append(samples.total)
        self._position = (step, adam)
        if len(self._points) > len(kept):
            self._points = {past: self._points[past] for past in kept}

    def latest(self, settings: AdamSettings) -> SamplingState:
        """The step just taken, for a callback."""
        first = (self.step - 1) * self._n_variances
        mean_variance, norm_variance = self._variances[first : first + 2]
        x = settings.layout.export(self.x)
        return SamplingState(self.step, x, mean_variance, norm_variance)

    def run(self, settings: AdamSettings, *, stopped: bool = False, lean: bool = False) -> Run:
        """The finished steps, in new arrays. A `lean` run has no samples, and only the two ends."""
        step, layout = self.step, settings.layout
        mean_variance, norm_variance, *of_parts = self._variance_table().T.copy()
        kept = [0] if lean else settings.kept_steps(step)
        points = {past: self._points[past] for past in kept} | {step: self.x}
        samples = None if lean else self._kept_samples(settings)
        return Run(
            x=layout.export(self.x),
            seed=self.seed,
            steps=step,
            mean_variance=mean_variance,
            norm_variance=norm_variance,
            parts={
                name: Variances(*of_parts[2 * index : 2 * index + 2])
                for index, name in enumerate(self._part_names)
            },
            trajectory=layout.hand_over(stacked(list(points.values()))),
            trajectory_steps=np.array(list(points), np.int64),
            samples=None if samples is None else layout.hand_over(samples),
            stopped=stopped,
        )

    def state_dict(self, settings: AdamSettings) -> dict[str, Any]:
        """All that is needed to go on from here, under the same settings."""
        return {
            "kind": "Walk",
            "step": self.step,
            "adam": self._position[1],
            "part_names": list(self._part_names),
            "figures": np.column_stack([self._lrs[: self.step], self._variance_table()]),
            "points": stacked([self._points[past] for past in settings.kept_steps(self.step)]),
            "samples": self._kept_samples(settings),
        }

    def load(self, settings: AdamSettings, parent: SavedFields) -> None:
        """Go on from the `state_dict` that a checkpoint holds under "walk"."""
        saved, layout = parent.section("walk", "Walk"), settings.layout

        def vectors(key: str, *leading: int) -> Array:
            shape = (*leading, layout.size)
            return layout.xp.asarray(saved.array(key, shape=shape, dtype=layout.dtype))

        step, names = saved.count("step"), saved["part_names"]
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise TypeError(f"{saved.name}['part_names'] must be a list of strings, got {names!r}")
        figures = saved.array("figures", shape=(step, 3 + 2 * len(names)), dtype="float64")
        self._lrs, self._variances = array("d", figures[:, 0]), array("d", figures[:, 1:].flat)
        for past, lr in enumerate(self._lrs, start=1):
            if lr != settings.lr_at(past):
                raise ValueError(
                    f"the saved run took step {past} with lr {lr!r}, but lr now gives "
                    f"{settings.lr_at(past)!r}; it must give the same"
                )
        kept = settings.kept_steps(step)
        # A run that kept every point may go on thinned.
        held = range(step + 1) if np.shape(saved["points"])[:1] == (step + 1,) else kept
        points = vectors("points", len(held))
        self._points = {past: points[held.index(past)].copy() for past in kept}
        if settings.keep_samples:
            self._samples = list(vectors("samples", step, settings.n_draws))
        self._part_names, self._position = tuple(names), (step, vectors("adam", 3))

    @property
    def _n_variances(self) -> int:
        return 2 + 2 * len(self._part_names)

    def _measure(
        self, settings: AdamSettings, samples: Samples, kernels: Any
    ) -> tuple[Array, list[float]]:
        """The step's gradient, and both variances of the total and then of each part."""
        driving, measured = settings.n_samples, settings.n_variance_samples
        gradient = samples.total[0] if driving == 1 else None
        variances = [math.nan] * self._n_variances
        if measured > 1:
            mean, _, summary = kernels.gradient_stats(samples.total[:measured])
            gradient = mean if measured == driving else gradient
            summaries = [summary]
            for name in self._part_names:
                summaries.append(kernels.gradient_stats(samples.parts[name][:measured])[2])
            # Joined first, so that a device is waited for only once.
            joined = settings.layout.xp.concatenate(summaries) if self._part_names else summary
            variances = to_host(joined).tolist()
        if gradient is None:
            gradient = kernels.gradient_stats(samples.total[:driving])[0]
        return gradient, variances

    def _variance_table(self) -> Array:
        columns = self._n_variances
        return np.array(self._variances[: self.step * columns]).reshape(self.step, columns)

    def _kept_samples(self, settings: AdamSettings) -> Array | None:
        if not settings.keep_samples:
            return None
        if self.step == 0:
            layout = settings.layout
            return layout.xp.empty((0, settings.n_draws, layout.size), layout.dtype)
        return stacked(self._samples[: self.step])
