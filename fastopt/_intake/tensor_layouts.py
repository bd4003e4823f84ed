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
        self._marks: list[int] = []
        self._are_alike: Callable[..., bool] | None = None

    def of(self, tensors: Sequence[Any], marks: list[int]) -> list[object]:
        """A comparable value for each tensor, in a list that must not be changed.

        Args:
            marks: One more number for each, such as its address, which becomes part of the value.
        """
        if not (marks == self._marks and self._are_alike and self._are_alike(*tensors)):
            each = zip(tensors, marks, strict=True)
            layouts: list[object] = [(_FIELDS(t), t.stride(), t.is_neg(), m) for t, m in each]
            are_alike = _guard(tensors) if guards_work() else None
            self._layouts, self._marks, self._are_alike = layouts, marks, are_alike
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
