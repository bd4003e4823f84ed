"""One parameter's state, on its way to and from a state dict."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fastopt._intake import Call, as_tensor
from fastopt.first_order.storage import Slot
from fastopt.interop.torch.groups import State
from fastopt.interop.torch.shards import is_distributed
from fastopt.interop.torch.step_counts import new_count


def portable(state: State, slots: Sequence[Slot]) -> State:
    """With each sum that outgrew its dtype infinite, as it would be in PyTorch.

    Its true value goes in an extra entry, which only our classes read. A `DTensor` keeps our own
    form, since all processes must save the same entries.
    """
    for key in (slot.key for slot in slots if slot.sums_squares):
        sums = state.get(key)
        # A tensor whose storage is freed for offloading has no address.
        readable = sums is not None and not is_distributed(sums) and sums.data_ptr()
        if readable and (outgrown := state[key] < 0).any():
            infinite = state[key].masked_fill(outgrown, math.inf)
            state = state | {key: infinite, _outgrown_key(key, infinite.dtype): state[key].clone()}
    return state


def checked_copy(
    label: str,
    param: torch.Tensor,
    entries: Mapping[str, Any],
    slots: Sequence[Slot],
    dtype: torch.dtype,
) -> State:
    """A loaded state, with its slots in memory of their own, laid out as the parameter is."""
    state = {name: value for name, value in with_tensors(entries).items() if value is not None}
    if not state:
        return state
    for name in (slot.key for slot in slots):
        value = state.get(name)
        if not isinstance(value, torch.Tensor) or value.shape != param.shape:
            found = (
                f"shape {tuple(value.shape)}" if isinstance(value, torch.Tensor) else repr(value)
            )
            raise ValueError(
                f"the loaded {name} of {label} must have shape {tuple(param.shape)}; got {found}"
            )
        if is_distributed(value) != is_distributed(param):
            raise TypeError(
                f"{label} and its loaded {name} must both be DTensors, or neither; "
                "torch.distributed.checkpoint's set_optimizer_state_dict converts them"
            )
        if (outgrown := state.pop(_outgrown_key(name, dtype), None)) is not None:
            value = outgrown.where(value.isinf(), value)
        state[name] = copy_like(param, value, dtype)
    for name in state.keys() - {slot.key for slot in slots}:
        if name == "step":
            state[name] = new_count(label, state[name])
        elif isinstance(state[name], torch.Tensor):
            state[name] = state[name].to(param.device, copy=True)
    return state


def copy_like(param: torch.Tensor, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_like(param.detach(), dtype=dtype).copy_(values.detach())


def with_tensors(entries: Mapping[str, Any]) -> dict[str, Any]:
    """With tensors in place of the arrays that `fastopt.load_state` gives."""
    return {
        name: as_tensor(value.copy()) if isinstance(value, np.ndarray) else value
        for name, value in entries.items()
    }


def exported(saved: Any, call: Call) -> Any:
    """Nested dicts and lists, with each of our arrays as a tensor. A tensor must lead the call."""
    if isinstance(saved, dict):
        return {key: exported(value, call) for key, value in saved.items()}
    if isinstance(saved, list):
        return [exported(value, call) for value in saved]
    return call.result(saved) if isinstance(saved, call.xp.ndarray) else saved


def _outgrown_key(slot_key: str, dtype: torch.dtype) -> str:
    """Our form's scale depends on the dtype of the arithmetic."""
    return f"{slot_key}_outgrown_{'float64' if dtype is torch.float64 else 'float32'}"
