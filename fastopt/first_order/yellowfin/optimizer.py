"""YellowFin over plain arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fastopt._atomic import uninterrupted
from fastopt._state.fields import SavedFields
from fastopt.first_order.optimizer import Schedule, checked_schedule, saved_schedule, value_at
from fastopt.first_order.parameters import Parameters
from fastopt.first_order.tensors import Guard, StepInfo
from fastopt.first_order.yellowfin.tuned import SLOTS, Tuned
from fastopt.first_order.yellowfin.tuner import Preset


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
        self._start_tuner(locals())
        self.lr_factor = lr_factor
        self._params = Parameters(params, SLOTS)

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
        return self._params.steps

    def step(self, grads: Any) -> StepInfo:
        """Tune, then move the parameters in place. The gradients are only read.

        Args:
            grads: Mirrors `params`. A None leaves that parameter and its momentum as they are.

        Raises:
            ValueError: A gradient is not finite, unless `skip_nonfinite`. Nothing is changed.
        """
        with self._params.lock:
            grads, taken = self._params.match(grads), self._params.steps_of_each
            if all(grad is None for grad in grads):
                return StepInfo(False, None)
            resting = [index for index, grad in enumerate(grads) if grad is None and taken[index]]
            factors = [value_at("lr_factor", self._lr_factor, self.steps + 1)] * len(grads)
            with uninterrupted():
                info = self._tuned_step(self._params.tensors(), grads, resting, factors)
                if info.applied:
                    self._params.count_step(grads)
            return info

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings, the statistics and the moments, but not of the parameters."""
        with self._params.lock:
            return {
                "kind": "YellowFin",
                "lr_factor": None if callable(self._lr_factor) else self._lr_factor,
                **self._tuner_state(),
                "guard": self._guard.as_dict(),
                **self._params.state_dict(),
            }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. Its settings replace this optimizer's."""
        saved = SavedFields(state, "YellowFin")
        tuner, guard = self._read_tuner_state(saved), Guard(saved.section("guard"))
        factor = saved_schedule("lr_factor", saved, self._lr_factor)
        with self._params.lock, uninterrupted():
            self._params.load(saved, SLOTS)
            self._settings, self._tuning = tuner
            self._guard, self._lr_factor = guard, factor

    def __repr__(self) -> str:
        return (
            f"YellowFin({self._params!r}, steps={self.steps}, lr={self.lr:.3g}, "
            f"momentum={self.momentum:.3g})"
        )
