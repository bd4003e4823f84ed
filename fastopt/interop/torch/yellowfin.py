"""YellowFin for PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._state.fields import SavedFields
from fastopt.first_order.tensors import Slot, StepInfo, Tensors
from fastopt.first_order.yellowfin.tuned import SLOTS, Tuned
from fastopt.first_order.yellowfin.tuner import Preset, TunerSettings
from fastopt.interop.torch.base import FusedOptimizer, Members

# Keys that a group written for another optimizer may hold, and that would silently do nothing.
_NOT_APPLIED = ("weight_decay", "momentum", "nesterov", "maximize", "preset", "lr_factor")


class YellowFin(Tuned, FusedOptimizer):
    """`fastopt.YellowFin`, with its keywords and its readable estimates, for PyTorch.

    One tuner serves all parameter groups. A group's "lr" starts as `lr_factor` and multiplies the
    tuned learning rate, so that LR schedulers work.
    """

    def __init__(
        self,
        params: ParamsT,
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
        lr_factor: float = 1.0,
        skip_nonfinite: bool = False,
    ) -> None:
        self._start_tuner(locals())
        super().__init__(params, {"lr": _checks.number("lr_factor", lr_factor, at_least=0)})

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "kind": "torch.YellowFin", **self._tuner_state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        tuner = self._read_tuner_state(SavedFields(state_dict, "torch.YellowFin", "state_dict"))
        with self._lock, uninterrupted():
            super().load_state_dict(state_dict)
            self._settings, self._tuning = tuner

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_settings": self._settings, "_tuning": self._tuning}

    def _checked_group(self, group: Mapping[str, Any]) -> float:
        if shared := [name for name in TunerSettings.SETTINGS if name in group]:
            raise ValueError(f"{shared[0]} cannot be set for a group, since one tuner serves all")
        if ignored := [name for name in _NOT_APPLIED if group.get(name)]:
            raise ValueError(f"a group sets {ignored[0]}, which YellowFin does not apply to groups")
        return _checks.number("lr", group["lr"], at_least=0)

    def _slots(self, settings: float) -> Sequence[Slot]:
        return SLOTS

    def _apply(self, tensors: Tensors, members: Members, settings: list[float]) -> StepInfo:
        resting = [index for index, grad in enumerate(members.grads) if grad is None]
        factors = [settings[index] for index in members.group_indices]
        return self._tuned_step(tensors, members.grads, resting, factors)
