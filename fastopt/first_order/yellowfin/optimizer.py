"""YellowFin over plain arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fastopt._atomic import uninterrupted
from fastopt._state.fields import SavedFields
from fastopt.first_order.guard import StepInfo
from fastopt.first_order.optimizer import ArrayOptimizer, Schedule, checked_schedule
from fastopt.first_order.storage import Storage
from fastopt.first_order.tensors import Tensors
from fastopt.first_order.yellowfin.tuned import SLOTS, Tuned
from fastopt.first_order.yellowfin.tuner import Preset


class YellowFin(Tuned, ArrayOptimizer):
    """Momentum SGD with one learning rate and one momentum, both tuned at every step.

        z ← momentum · z + g
        x ← x − lr z

    The tuner (Zhang and Mitliagkas, 2017) estimates the curvature range, the gradient's variance
    and the distance to the optimum, which you can read after each step, with `lr` and `momentum`.
    Use it on a loss of order one: gradients 100 times smaller give steps 100 times larger, until
    `eps` swamps them, and large ones overshoot at `lr0` and then stall. A zero gradient applies
    the momentum and changes no statistic.

    Args:
        params: An array, or nested dicts, lists and tuples of them, stepped in place.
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
        skip_nonfinite: Skip a step that is not finite, or would overflow, instead of raising.

    Example:
        >>> import fastopt, numpy as np
        >>> x = np.array([3.0, -4.0])
        >>> optimizer = fastopt.YellowFin(x, preset="classic")
        >>> optimizer.step(2 * x)
        StepInfo(applied=True, grad_norm=10.0)
        >>> x, round(optimizer.h_max, 6)
        (array([ 2.4, -3.2]), 100.0)
    """

    _SCHEDULE = "lr_factor"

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
        super().__init__(params, SLOTS, lr_factor, Storage(Storage.DEFAULTS))
        self._current_tensors().refuse_16_bit("YellowFin")

    @property
    def lr_factor(self) -> Schedule:
        """A number, or a function of the step, counted from 1. It may be set between steps."""
        return self._schedule

    @lr_factor.setter
    def lr_factor(self, factor: Schedule) -> None:
        self._schedule = checked_schedule("lr_factor", factor)

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings, the statistics and the moments, but not of the parameters."""
        with self._lock:
            return {"kind": "YellowFin", **self._tuner_state(), **self._shared_state()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a `state_dict()`. Its settings replace this optimizer's."""
        saved = SavedFields(state, "YellowFin")
        tuner = self._read_tuner_state(saved)
        with self._lock, uninterrupted():
            self._load_shared_state(saved, SLOTS, self._storage)
            self._settings, self._tuning = tuner

    def __repr__(self) -> str:
        return (
            f"YellowFin({self._params_repr()}, steps={self.steps}, lr={self.lr:.3g}, "
            f"momentum={self.momentum:.3g})"
        )

    def _apply(self, tensors: Tensors, grads: list[Any], rate: float) -> StepInfo:
        resting = [i for i, grad in enumerate(grads) if grad is None and self._steps_of_each[i]]
        return self._tuned_step(tensors, grads, resting, [rate] * len(grads))
