"""The dtypes, shapes, strides and devices of many PyTorch tensors, asked for at every step."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

_FIELDS = attrgetter("dtype", "shape", "device")


class TensorLayouts:
    """Describes a list of tensors, and gives the same answer again if they are laid out alike.

    Asking each tensor takes longer than stepping a small one. `torch.compile` has a guard that
    compares them all in one call, ten times as fast. It is private, so it is tried before use.
    """

    def __init__(self) -> None:
        self._layouts: list[object] = []
        self._are_alike: Callable[..., bool] | None = None

    def of(self, tensors: Sequence[Any]) -> list[object]:
        """One comparable value for each. The list must not be changed."""
        are_alike = self._are_alike if len(tensors) == len(self._layouts) else None
        if not (are_alike and are_alike(*tensors)):
            self._layouts = [(_FIELDS(t), t.stride(), t.is_neg()) for t in tensors]
            self._are_alike = _guard(tensors) if guards_work() else None
        return self._layouts


def _guard(tensors: Sequence[Any]) -> Callable[..., bool]:
    """A test of other tensors against these, which it does not keep alive."""
    guards = sys.modules["torch"]._C._dynamo.guards
    unchanging = {"dynamic_dims_sizes": None, "dynamic_dims_strides": None}
    check: Callable[..., bool] = guards.TensorGuards(*tensors, **unchanging).check
    return check


@functools.cache
def guards_work() -> bool:
    """Whether this release of PyTorch has the guard, and it notices every kind of difference."""
    torch = sys.modules["torch"]
    try:
        like = torch.zeros(2, 2, dtype=torch.float32, device="cpu")
        different = like[:1], like.T, like.double(), like.to("meta"), torch._neg_view(like)
        is_alike = _guard([like])
        return is_alike(like.clone()) and not any(map(is_alike, different))
    except (AttributeError, TypeError, RuntimeError):
        return False
