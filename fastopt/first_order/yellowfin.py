"""YellowFin: momentum SGD that tunes its own learning rate and momentum."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fastopt._checks import NonFiniteError
from fastopt._state.fields import SavedFields
from fastopt.first_order.optimizer import Schedule, checked_schedule, saved_schedule, value_at
from fastopt.first_order.parameters import Parameters
from fastopt.first_order.tensors import Guard, StepInfo, Tensors
from fastopt.first_order.yellowfin_tuner import Measurement, Preset, Settings, Tuning, tune
from fastopt_kernels.interface.first_order import YellowFinCoefficients

MOMENTS = {"momentum_buffer": 0.0, "grad_avg": 0.0}
_AVERAGE = 2  # Its place among a tensor's arrays, after the parameter and the buffer.


def _usable_lr(lr: float, dtype: np.dtype[Any]) -> float:
    """Refuse a rate that would narrow to infinity. Without `eps`, it grows as 1 / ‖g‖²."""
    if lr > float(np.finfo(dtype).max):
        raise NonFiniteError(
            f"the tuned learning rate is {lr:g}, which overflows {dtype}. Nothing was changed. "
            "Rescale the loss, or set eps."
        )
    return lr


class Tuned:
    """The tuner's state and its step, which the PyTorch optimizer shares.

    The four estimates are NaN until the first gradient that is not zero.
    """

    _settings: Settings
    _tuning: Tuning
    _guard: Guard

    @property
    def lr(self) -> float:
        """The tuned learning rate of the last step, without `lr_factor`."""
        return self._tuning.lr

    @property
    def momentum(self) -> float:
        """The tuned momentum of the last step."""
        return self._tuning.momentum

    @property
    def h_min(self) -> float:
        """The low end of the estimated curvature range."""
        return self._tuning.h_min

    @property
    def h_max(self) -> float:
        """The high end of the estimated curvature range."""
        return self._tuning.h_max

    @property
    def variance(self) -> float:
        """The gradient's estimated variance, summed over its components."""
        return self._tuning.variance

    @property
    def distance(self) -> float:
        """The estimated distance to the optimum."""
        return self._tuning.distance

    def _start_tuner(self, settings: Settings, skip_nonfinite: bool) -> None:
        self._settings, self._tuning = settings, Tuning(settings.lr0, settings.mu0)
        self._guard = Guard(None, skip_nonfinite).checked()

    def _tuned_step(
        self,
        tensors: Tensors,
        grads: Sequence[Any],
        resting: Sequence[int],
        factors: Sequence[float],
    ) -> StepInfo:
        """One read-only pass to measure, and one pass to step.

        Args:
            tensors: Each parameter with `MOMENTS`.
            grads: A gradient, or None, for each.
            resting: Those that have no gradient now, but had one before. They stay where they
                are, and count as zeros in the statistics.
            factors: What multiplies each one's learning rate.
        """
        given = [index for index, grad in enumerate(grads) if grad is not None]
        keys: list[float | None] = list(factors)
        for index in resting:
            keys[index] = None
        with tensors.reading(grads, zeros=resting) as batch:
            norm, product, average_square, nonzeros = batch.measure(_AVERAGE)
            if not self._guard.admits(norm):
                return StepInfo(False, norm)
            size = sum(tensors.params[index].size for index in (*given, *resting))
            measured = Measurement(norm, product, average_square, nonzeros / max(size, 1))
            tuning, grad_scale, step_scale, gain = tune(self._settings, self._tuning, measured)

            def coefficients(factor: float | None, dtype: np.dtype[Any]) -> YellowFinCoefficients:
                if factor is None:
                    return YellowFinCoefficients(gain, clip=0.0, lr=0.0, momentum=1.0)
                lr = _usable_lr(factor * tuning.lr, dtype)
                return YellowFinCoefficients(gain, step_scale, lr, tuning.momentum)

            batch.step(keys, coefficients, grad_scale)
        self._tuning = tuning
        return StepInfo(True, norm)

    def _tuner_state(self) -> dict[str, Any]:
        return {"settings": self._settings._asdict(), "tuning": self._tuning.state_dict()}

    def _read_tuner_state(self, saved: SavedFields) -> tuple[Settings, Tuning]:
        settings = saved.record("settings", self._settings).checked()
        return settings, Tuning.loaded(saved.section("tuning"))


class YellowFin(Tuned):
    """Momentum SGD with one learning rate and one momentum, both tuned at every step.

        z ← momentum · z + g
        x ← x − lr z

    The tuner (Zhang and Mitliagkas, 2017) estimates the curvature range, the gradient's variance
    and the distance to the optimum, which you can read after each step, with `lr` and `momentum`.
    It is not scale-free: gradients 100 times smaller give steps 100 times larger, until `eps`
    swamps them. A zero gradient applies the momentum and changes no statistic.

    Args:
        params: An array, or a sequence or dict of arrays, stepped in place.
        preset: "current" is the authors' present optimizer, and "classic" their first. It gives
            each option that is left as None, shown below as current / classic.
        lr0: The first step's learning rate: 1e-4 / 0.1.
        mu0: The first step's momentum: 0.
        beta: The decay of every running average: 0.999.
        window: How many steps the curvature's extremes span: 20.
        zero_debias: Divide the averages by 1 − betaᵗ: on.
        log_smooth: Average the curvatures as logarithms: on / off.
        smooth_lr_mu: Average lr and momentum over time too: off / on.
        ramp: Raise lr linearly over the first 10 · window steps: on / off.
        adaptive_clip: Clip to 10 √h_max for the statistics, and √h_max for the step: on / off.
        clip: A fixed limit on the gradients' global norm: none.
        sparsity_debias: Correct the estimates for the share of zeros in the gradient: off.
        eps: Guards the divisions: 1e-6 / 0.
        lr_factor: Multiplies lr in the update alone. A number, or a function of the step.
        skip_nonfinite: Skip a step whose gradients are not all finite, instead of raising.

    Example:
        >>> import fastopt, numpy as np
        >>> x = np.array([3.0, -4.0])
        >>> optimizer = fastopt.YellowFin(x, preset="classic")
        >>> optimizer.step(2 * x)
        StepInfo(applied=True, grad_norm=10.0)
        >>> x, round(optimizer.h_max, 6)
        (array([ 2.4, -3.2]), 100.0)
    """

    def __init__(
        self,
        params: Any,
        *,
        preset: Preset = "current",
        lr0: float | None = None,
        mu0: float | None = None,
        beta: float | None = None,
        window: int | None = None,
        zero_debias: bool | None = None,
        log_smooth: bool | None = None,
        smooth_lr_mu: bool | None = None,
        ramp: bool | None = None,
        adaptive_clip: bool | None = None,
        clip: float | None = None,
        sparsity_debias: bool | None = None,
        eps: float | None = None,
        lr_factor: Schedule = 1.0,
        skip_nonfinite: bool = False,
    ) -> None:
        self._start_tuner(Settings.of(preset, locals()), skip_nonfinite)
        self.lr_factor = lr_factor
        self._params = Parameters(params, MOMENTS)
        self._steps = 0

    @property
    def lr_factor(self) -> Schedule:
        """A number, or a function of the step, counted from 1. It may be set between steps."""
        return self._lr_factor

    @lr_factor.setter
    def lr_factor(self, factor: Schedule) -> None:
        self._lr_factor = checked_schedule("lr_factor", factor)

    @property
    def steps(self) -> int:
        """How many steps have been applied."""
        return self._steps

    def step(self, grads: Any) -> StepInfo:
        """Tune, then move the parameters in place. The gradients are only read.

        Args:
            grads: Mirrors `params`. A None leaves that parameter and its momentum as they are.

        Raises:
            ValueError: A gradient is not finite, unless `skip_nonfinite`. Nothing is changed.
        """
        grads = self._params.match(grads)
        given = [index for index, grad in enumerate(grads) if grad is not None]
        if not given:
            return StepInfo(False, None)
        taken = self._params.steps
        resting = [index for index, grad in enumerate(grads) if grad is None and taken[index]]
        factor = value_at("lr_factor", self._lr_factor, self._steps + 1)
        info = self._tuned_step(self._params.tensors, grads, resting, [factor] * len(grads))
        if info.applied:
            self._params.count_step(given)
            self._steps += 1
        return info

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings, the statistics and the moments, but not of the parameters."""
        return {
            "kind": "YellowFin",
            "lr_factor": None if callable(self._lr_factor) else self._lr_factor,
            **self._tuner_state(),
            "guard": self._guard._asdict(),
            "steps": self._steps,
            "params": self._params.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. Its settings replace this optimizer's."""
        saved = SavedFields(state, "YellowFin")
        tuner, guard = self._read_tuner_state(saved), saved.record("guard", self._guard).checked()
        factor, steps = saved_schedule("lr_factor", saved, self._lr_factor), saved.count("steps")
        self._params.load(saved.section("params"))
        self._settings, self._tuning = tuner
        self._guard, self._lr_factor, self._steps = guard, factor, steps

    def __repr__(self) -> str:
        return (
            f"YellowFin({self._params!r}, steps={self._steps}, lr={self.lr:.3g}, "
            f"momentum={self.momentum:.3g})"
        )
