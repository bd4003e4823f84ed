"""The core of the sampling loop: measure a step's samples, move by Adam, and keep the record."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt._workers.errors import SampleValueError, SamplingError
from fastopt.stochastic.run import Run, SamplingState, Variances
from fastopt.stochastic.samples import Samples, require_same_parts
from fastopt.stochastic.settings import Settings
from fastopt.stochastic.space import Space, stacked
from fastopt_kernels.arrays import Array, namespace, to_host
from fastopt_kernels.interface.first_order import FIRST_ORDER
from fastopt_kernels.interface.statistics import STATISTICS

_KIND = "Walk"


class Walk:
    """A path of Adam steps, each taken on samples that someone else has drawn.

    A step is prepared on a copy of Adam's state and takes effect in one assignment. The lists may
    run ahead of it, and are cut to length when read. So neither an error nor Ctrl-C can leave half
    a step behind.
    """

    def __init__(self, space: Space, x: Array, settings: Settings, seed: int) -> None:
        settings.rule.coefficients(
            0.0, 1, space.dtype
        )  # Refuses an eps that the dtype cannot hold.
        self._space, self._settings, self._seed = space, settings, seed
        adam = space.xp.zeros((3, space.size), space.dtype)  # The point and the two moments.
        adam[0] = x
        self._position: tuple[int, Array] = (0, adam)
        self._part_names: tuple[str, ...] = ()
        self._figures: list[list[float]] = []  # Each step's lr, then the variances, two by two.
        self._points: list[Array] = [x.copy()]
        self._samples: list[Array] = []

    @property
    def step(self) -> int:
        """How many steps are finished."""
        return self._position[0]

    @property
    def x(self) -> Array:
        """The current point, flat. It is never written again, and must not be."""
        return self._position[1][0]

    def advance(self, samples: Samples) -> None:
        """Take the next step, on samples drawn at `x`. If this raises, nothing has changed."""
        settings, space = self._settings, self._space
        finished, adam = self._position
        step, lr = finished + 1, settings.lr_at(finished + 1)
        if samples.parts or self._part_names:
            self._agree_on_parts(samples, step)
        backend = space.backend
        gradient, variances = self._measure(samples, STATISTICS.on(backend).gradient_stats)
        if settings.n_variance_samples > 1 and not math.isfinite(sum(variances)):
            samples.require_finite(step)

        adam = adam.copy()
        coefficients = settings.rule.coefficients(lr, step, space.dtype)
        x = adam[0]
        FIRST_ORDER.on(backend).step(coefficients, gradient, (x, adam[1], adam[2]))
        if not _all_finite(adam):
            samples.require_finite(step)
            largest = float(abs(samples.total[: settings.n_samples]).max())
            raise SamplingError(
                f"Adam's state would overflow {space.dtype}, with gradients as large as "
                f"{largest:.3g} and lr {lr:g}; scale them down",
                step=step,
            )

        self._figures[finished:] = [[lr, *variances]]
        every = settings.trajectory_every
        if every is not None and step % every == 0:
            self._points[step // every :] = [x.copy()]
        if settings.keep_samples:
            self._samples[finished:] = [samples.total]
        self._position = (step, adam)

    def latest(self) -> SamplingState:
        """The step just taken, for a callback."""
        _, mean_variance, norm_variance, *_ = self._figures[self.step - 1]
        return SamplingState(self.step, self._space.export(self.x), mean_variance, norm_variance)

    def run(self, *, stopped: bool = False) -> Run:
        """The finished steps, in arrays that share nothing with the walk."""
        step, space = self.step, self._space
        _, mean_variance, norm_variance, *of_parts = self._table().T.copy()
        points, point_steps = self._kept_points(), self._kept_steps(step)
        if point_steps[-1] != step:
            points, point_steps = [*points, self.x], [*point_steps, step]
        return Run(
            x=space.export(self.x),
            seed=self._seed,
            steps=step,
            mean_variance=mean_variance,
            norm_variance=norm_variance,
            parts={
                name: Variances(*of_parts[2 * index : 2 * index + 2])
                for index, name in enumerate(self._part_names)
            },
            trajectory=space.hand_over(stacked(points)),
            trajectory_steps=np.array(point_steps, np.int64),
            samples=space.hand_over(self._kept_samples()) if self._settings.keep_samples else None,
            stopped=stopped,
        )

    def state_dict(self) -> dict[str, Any]:
        """Copies of all that is needed to go on from here, under the same settings."""
        return {
            "kind": _KIND,
            "step": self.step,
            "adam": self._position[1].copy(),
            "part_names": list(self._part_names),
            "figures": self._table(),
            "points": stacked(self._kept_points()),
            "samples": self._kept_samples() if self._settings.keep_samples else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`. Everything is checked before anything is changed."""
        saved, settings, space = SavedFields(state, _KIND), self._settings, self._space

        def vectors(key: str, *leading: int) -> Array:
            array = saved.array(key, shape=(*leading, space.size), dtype=space.dtype)
            return space.xp.asarray(array)

        step, names = saved.count("step"), saved["part_names"]
        if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise TypeError(f"{saved.name}['part_names'] must be a list of strings, got {names!r}")
        figures = saved.array("figures", shape=(step, 3 + 2 * len(names)), dtype="float64").tolist()
        for past, (lr, *_) in enumerate(figures, start=1):
            if lr != settings.lr_at(past):
                raise ValueError(
                    f"the saved run took step {past} with lr {lr!r}, but lr now gives "
                    f"{settings.lr_at(past)!r}; it must give the same"
                )
        adam, points = vectors("adam", 3), vectors("points", len(self._kept_steps(step)))
        samples = vectors("samples", step, settings.n_draws) if settings.keep_samples else []
        self._part_names, self._figures = tuple(names), figures
        self._points = [points[row] for row in range(len(points))]
        self._samples = [samples[row] for row in range(len(samples))]
        self._position = (step, adam)

    def _agree_on_parts(self, samples: Samples, step: int) -> None:
        if step == 1:
            self._part_names = tuple(samples.parts)
        else:
            try:
                require_same_parts(self._part_names, samples.parts)
            except SampleValueError as error:
                error.step = step
                raise

    def _measure(self, samples: Samples, gradient_stats: Any) -> tuple[Array, list[float]]:
        """The step's gradient, and both variances of the total and then of each part."""
        driving, measured = self._settings.n_samples, self._settings.n_variance_samples
        gradient = samples.total[0] if driving == 1 else None
        variances = [math.nan] * (2 + 2 * len(self._part_names))
        if measured > 1:
            mean, _, summary = gradient_stats(samples.total[:measured])
            gradient = mean if measured == driving else gradient
            summaries = [summary]
            for name in self._part_names:
                summaries.append(gradient_stats(samples.parts[name][:measured])[2])
            # Joined first, so that a device is waited for only once.
            joined = self._space.xp.concatenate(summaries) if self._part_names else summary
            variances = to_host(joined).tolist()
        if gradient is None:
            gradient = gradient_stats(samples.total[:driving])[0]
        return gradient, variances

    def _table(self) -> Array:
        columns = 3 + 2 * len(self._part_names)
        return np.array(self._figures[: self.step], np.float64).reshape(self.step, columns)

    def _kept_steps(self, step: int) -> list[int]:
        every = self._settings.trajectory_every
        return [0] if every is None else list(range(0, step + 1, every))

    def _kept_points(self) -> list[Array]:
        return self._points[: len(self._kept_steps(self.step))]

    def _kept_samples(self) -> Array:
        if self.step == 0:
            space = self._space
            return space.xp.empty((0, self._settings.n_draws, space.size), space.dtype)
        return stacked(self._samples[: self.step])


def _all_finite(array: Array) -> bool:
    if type(array) is np.ndarray:  # Counting takes half the time of `all` on a short array.
        return bool(np.count_nonzero(np.isfinite(array)) == array.size)
    return bool(namespace(array).isfinite(array).all())
