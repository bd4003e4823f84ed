"""YellowFin for PyTorch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim.optimizer import ParamsT

from fastopt import _checks
from fastopt._state.fields import SavedFields
from fastopt.first_order.guard import StepInfo, in_one_process
from fastopt.first_order.storage import Slot
from fastopt.first_order.tensors import Tensors
from fastopt.first_order.yellowfin.tuned import SLOTS, Tuned
from fastopt.first_order.yellowfin.tuner import Preset, TunerSettings
from fastopt.interop.torch.fused import FusedOptimizer
from fastopt.interop.torch.groups import Group, States, current_lr
from fastopt.interop.torch.members import Members

# Keys that a group written for another optimizer may hold, and that would silently do nothing.
_NOT_APPLIED = ("weight_decay", "momentum", "nesterov", "maximize", "preset", "lr_factor")


class YellowFin(Tuned, FusedOptimizer):
    """`fastopt.YellowFin`, with its keywords and its readable estimates, for PyTorch.

    One tuner serves all parameter groups, and is kept in the first, as "tuner". A group's "lr"
    starts as `lr_factor` and multiplies the tuned learning rate, so that LR schedulers work.
    """

    _PICKLED = ("_guard", "_settings", "_tuning", "_published")
    _STEPS_WITHOUT_GRADIENT = True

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

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._publish_tuner()

    def _checked_group(self, group: Mapping[str, Any]) -> float:
        if shared := [name for name in TunerSettings.SETTINGS if name in group]:
            raise ValueError(f"{shared[0]} cannot be set for a group, since one tuner serves all")
        if ignored := [name for name in _NOT_APPLIED if group.get(name)]:
            raise ValueError(f"a group sets {ignored[0]}, which YellowFin does not apply to groups")
        return current_lr(group)

    def _slots(self, settings: float) -> Sequence[Slot]:
        return SLOTS

    def _apply(self, members: Members, grads: list[Any], settings: list[float]) -> StepInfo:
        if not isinstance(members.tensors, Tensors):
            raise ValueError("the parameters are on several devices; YellowFin needs them on one")
        self._follow_tuner()
        resting = [index for index, grad in enumerate(grads) if grad is None]
        factors = [settings[index] for index in members.group_indices]
        gather = members.shards.gather if members.shards else in_one_process
        info = self._tuned_step(members.tensors, grads, resting, factors, gather)
        self._publish_tuner()
        return info

    def _loaded_groups(self, saved: SavedFields) -> list[Group]:
        groups = super()._loaded_groups(saved)
        if saved.entries.get("kind") == "torch.YellowFin":  # The first release's layout.
            groups[0]["tuner"] = {key: saved[key] for key in ("settings", "tuning")}
        self._read_tuner_state(SavedFields(groups[0], name="param_groups[0]").section("tuner"))
        return groups

    def _adopt(self, states: States) -> None:
        super()._adopt(states)
        self._follow_tuner()

    def _publish_tuner(self) -> None:
        self._published = self.param_groups[0]["tuner"] = self._tuner_state()

    def _follow_tuner(self) -> None:
        """Take on a tuner that was put in the first group since our last step."""
        tuner = self.param_groups[0].get("tuner", self._published)
        if tuner is not self._published:
            saved = SavedFields(tuner, name="param_groups[0]['tuner']")
            self._settings, self._tuning = self._read_tuner_state(saved)
            self._published = tuner
