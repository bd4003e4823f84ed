"""What all our optimizers add to `torch.optim.Optimizer`: a lock, and loads that are checked."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch.optim.optimizer import ParamsT

from fastopt._atomic import StepLock, uninterrupted
from fastopt._state.fields import SavedFields
from fastopt.interop.torch.groups import Group, States
from fastopt.interop.torch.saved import with_tensors
from fastopt.interop.torch.step_hooks import hooked_when_watched


class CheckedOptimizer(torch.optim.Optimizer):
    """Converts its state inside PyTorch's hooks, so that the user's see only saved state dicts."""

    _PICKLED: ClassVar[tuple[str, ...]] = ()  # Attributes, beyond the three that PyTorch keeps.

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._lock = StepLock()
        super().__init__(params, defaults)

    def state_dict(self) -> dict[str, Any]:
        """The state in PyTorch's format. As there, it may refer to the live tensors."""

        def finish(_: object, saved: dict[str, Any]) -> None:
            self._finish_saved(saved)

        with self._lock, self.register_state_dict_post_hook(finish, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a state dict: ours, our PyTorch namesake's, or one from `load_state`.

        Settings and shapes are checked after any pre-hooks have run, and before anything changes.
        """
        states: States = {}

        def check(_: object, hooked: dict[str, Any]) -> dict[str, Any]:
            saved = SavedFields(hooked, name="state_dict")
            groups = self._loaded_groups(saved)
            states.update(self._loaded_states(saved, groups))
            return {"state": {}, "param_groups": groups}  # PyTorch would cast the states.

        SavedFields(state_dict, name="state_dict")
        with (
            self._lock,
            uninterrupted(),
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(lambda _: self._adopt(states), prepend=True),
        ):
            super().load_state_dict(state_dict)

    profile_hook_step: Any = staticmethod(hooked_when_watched)

    def __getstate__(self) -> dict[str, Any]:
        ours = {name: getattr(self, name) for name in ("_lock", *self._PICKLED)}
        return {**super().__getstate__(), **ours}

    def _finish_saved(self, saved: dict[str, Any]) -> None:
        """Convert the state dict that PyTorch has made, in place."""
        raise NotImplementedError

    def _loaded_groups(self, saved: SavedFields) -> list[Group]:
        """Copies of the saved groups, with what older ones lack. They are not checked yet."""
        sections = saved.sections("param_groups", len(self.param_groups))
        groups = [with_tensors(section.entries) for section in sections]
        for section, own in zip(sections, self.param_groups, strict=True):
            if len(section["params"]) != len(own["params"]):
                raise ValueError(
                    f"{section.name} has {len(section['params'])} parameters, which doesn't match "
                    f"the size of this optimizer's group, {len(own['params'])}"
                )
        return groups

    def _loaded_states(self, saved: SavedFields, groups: list[Group]) -> States:
        """Check the groups, and copy each parameter's state."""
        raise NotImplementedError

    def _adopt(self, states: States) -> None:
        """Finish a load, before any post-hooks run."""
        self.state.update(states)
