"""Reading PyTorch's parameter groups, whose settings may be tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fastopt import _checks

Group = dict[str, Any]
State = dict[str, Any]
States = dict[torch.Tensor, State]


def current_lr(group: Mapping[str, Any]) -> float:
    """It may be below zero, where rounding can leave the end of a schedule such as `LinearLR`."""
    lr = group["lr"]
    if type(lr) is float and math.isfinite(lr):
        return lr
    return _checks.number("lr", as_number("lr", lr))


def as_number(name: str, setting: Any) -> Any:
    """A tensor of one element, whatever its shape, as a Python number. Anything else as it is."""
    if not isinstance(setting, torch.Tensor):
        return setting
    if setting.numel() != 1:
        raise ValueError(f"Tensor {name} must be 1-element; got shape {tuple(setting.shape)}")
    return setting.item()


def labels_of(groups: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """What to call each parameter of each group in an error."""
    return [
        [f"parameter {name!r}" for name in group["param_names"]]
        if "param_names" in group and len(group["param_names"]) == len(group["params"])
        else [f"parameter {position} of group {index}" for position in range(len(group["params"]))]
        for index, group in enumerate(groups)
    ]
