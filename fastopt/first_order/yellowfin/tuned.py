"""The tuner's state and its step, which the array and PyTorch optimizers share."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from fastopt._checks import NonFiniteError
from fastopt._state.fields import SavedFields
from fastopt.first_order.guard import MAY_OVERFLOW_FROM, Gather, Guard, StepInfo, in_one_process
from fastopt.first_order.storage import Slot
from fastopt.first_order.tensors import Tensors
from fastopt.first_order.yellowfin.measurement import measure
from fastopt.first_order.yellowfin.tuner import TunerSettings, Tuning, tune
from fastopt_kernels.arrays import LARGEST
from fastopt_kernels.formulas import first_order as formulas
from fastopt_kernels.interface.first_order import Coefficients

SLOTS = (Slot("momentum_buffer"), Slot("grad_avg"))


class Tuned:
    """The four estimates are NaN until the first gradient that is not zero."""

    _settings: TunerSettings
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

    def _start_tuner(self, arguments: Mapping[str, Any]) -> None:
        self._settings = TunerSettings.from_preset(arguments)
        self._tuning = Tuning(self._settings.lr0, self._settings.mu0)
        self._guard = Guard({**arguments, "max_grad_norm": None})

    def _tuned_step(
        self,
        tensors: Tensors,
        grads: list[Any],
        resting: list[int],
        factors: list[float],
        gather: Gather = in_one_process,
    ) -> StepInfo:
        """One read-only pass to measure, and one pass to step.

        Args:
            tensors: Each parameter with `SLOTS`.
            grads: A gradient, or None, for each.
            resting: Those that have no gradient now, but had one before. They stay where they
                are, and count as zeros in the statistics.
            factors: What multiplies each one's learning rate.
            gather: Needed where these tensors are only one process's part.
        """
        tensors.refuse_16_bit("YellowFin")
        keys: list[float | None] = list(factors)
        for index in resting:
            keys[index] = None
        with tensors.call() as call:
            pending = tensors.read(call, grads, measured=True, zeros=resting)
            measured = measure(pending, gather)
            if not self._guard.admits_norm(measured.norm):
                return StepInfo(False, measured.norm)
            tuning, grad_scale, step_scale, gain = tune(self._settings, self._tuning, measured)
            clipped_norm = grad_scale * measured.norm
            moderate = float(clipped_norm < MAY_OVERFLOW_FROM)

            def coefficients(factor: float | None, dtype: np.dtype[Any]) -> Coefficients:
                if factor is None:
                    return formulas.yellowfin(gain, clip=0.0, lr=0.0, momentum=1.0, moderate=1.0)
                if (lr := factor * tuning.lr) > LARGEST[dtype]:  # Without eps it grows as 1 / ‖g‖².
                    raise NonFiniteError(
                        f"the tuned learning rate is {lr:g}, which overflows {dtype}. "
                        "Nothing was changed. Rescale the loss, or set eps."
                    )
                return formulas.yellowfin(gain, step_scale, lr, tuning.momentum, moderate)

            overflows = partial(pending.overflows, keys, coefficients, grad_scale)
            if not self._guard.admits_update(clipped_norm, overflows, gather):
                return StepInfo(False, measured.norm)
            pending.apply(keys, coefficients, grad_scale)
        self._tuning = tuning
        return StepInfo(True, measured.norm)

    def _tuner_state(self) -> dict[str, Any]:
        return {"settings": self._settings.as_dict(), "tuning": self._tuning.state_dict()}

    def _read_tuner_state(self, saved: SavedFields) -> tuple[TunerSettings, Tuning]:
        return TunerSettings(saved.section("settings")), Tuning.loaded(saved.section("tuning"))
