"""What an update rule is, and how one steps a single array."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from itertools import chain
from typing import Any, ClassVar, NamedTuple, Self, cast

import numpy as np

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._backend import backend_for
from fastopt._intake import FLOATS, Call, are_plain
from fastopt._state.fields import SavedFields
from fastopt.first_order.settings import CheckedSettings
from fastopt.first_order.tensors import suits_fused_kernels
from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients

_LARGEST = {dtype: float(np.finfo(dtype).max) for dtype in FLOATS}
_ROUNDS_TO_ZERO = {dtype: float(np.finfo(dtype).smallest_subnormal) / 2 for dtype in FLOATS}


class Slot(NamedTuple):
    """An array that an optimizer keeps beside each parameter."""

    key: str  # In saved state.
    start: float = 0.0


class Rule(CheckedSettings):
    """An element-wise update rule: its settings, its slots, and the formula that they select."""

    KIND: ClassVar[str]
    """In saved state."""

    def __init__(self, given: Mapping[str, Any] | SavedFields) -> None:
        super().__init__(given)
        numbers = [value for value in self.as_dict().values() if type(value) is float]
        self._largest_setting = max(numbers, default=0.0)

    def slots(self) -> Sequence[Slot]:
        """In the order in which the formula takes them, after the parameter."""
        return ()

    def formula(self, lr: float, step: int, dtype: np.dtype[Any]) -> Coefficients:
        """The formula with its coefficients, for a parameter's step number `step`, from 1."""
        raise NotImplementedError

    def coefficients(self, lr: float, step: int, dtype: np.dtype[Any]) -> Coefficients:
        """`formula`, or a refusal if a number would narrow to infinity."""
        coefficients = self.formula(lr, step, dtype)
        if lr + self._largest_setting > 1e9:  # No product or bias correction of less overflows.
            numbers = {"lr": lr, **self.as_dict()}
            for name, value in [*numbers.items(), *cast(Any, coefficients)._asdict().items()]:
                if type(value) is float and abs(value) > _LARGEST[dtype]:
                    cause = "" if name in numbers else f"lr is {lr:g}, so the step's "
                    raise ValueError(f"{cause}{name} is {value:g}, which overflows {dtype}")
        return coefficients

    @classmethod
    def of(cls, *values: Any) -> Self:
        """The rule with these `SETTINGS`, in order. Checking costs more than a small step."""
        try:
            rule = _remembered(cast(Any, cls), *values)
        except TypeError:  # A setting is unhashable, or is about to be refused again.
            rule = None
        return rule or cls(dict(zip(cls.SETTINGS, values, strict=True)))


@lru_cache(maxsize=64, typed=True)
def _remembered(rule_type: Any, *values: Any) -> Any:
    """None unless all are constants: a tensor, say, is hashable, yet can change."""
    leaves = chain.from_iterable(value if type(value) is tuple else (value,) for value in values)
    constant = all(leaf is None or isinstance(leaf, (float, int, str)) for leaf in leaves)
    return rule_type(dict(zip(rule_type.SETTINGS, values, strict=True))) if constant else None


def usable_eps(eps: float, dtype: np.dtype[Any]) -> float:
    """Refuse an epsilon that the dtype cannot hold."""
    if eps <= _ROUNDS_TO_ZERO[dtype]:
        raise ValueError(f"eps is {eps:g}, which rounds to zero in {dtype}; it must be larger")
    return eps


def step_array(
    rule: Rule, lr: float, step: int, grad: Any, written: list[Any], names: Sequence[str]
) -> None:
    """Check one tensor's arrays and step them. `names` are those of the written arguments."""
    if not (type(lr) is float and type(step) is int and 0 <= lr < math.inf and step > 0):
        lr, step = _checks.number("lr", lr, at_least=0), _checks.count("step", step)
    if are_plain([grad, *written]) and backend_for(on_device=False) == "cpu":
        FIRST_ORDER.on("cpu").step(rule.coefficients(lr, step, grad.dtype), grad, written)
        return
    with Call(**{names[0]: written[0]}) as call:
        arrays: list[Array] = []
        for name, value in zip(names, written, strict=False):
            arrays.append(call.written(name, value, arrays[0] if arrays else None))
        grad = call.read("grad", grad, arrays[0], any_layout=call.would_tile(arrays[0]))
        coefficients = rule.coefficients(lr, step, arrays[0].dtype)
        # Views of tensors may be plain too. A converted gradient hides where the original lies.
        if not (plain := are_plain([grad, *arrays]) and not grad.flags.owndata):
            call.refuse_overlaps()
        kernels = FIRST_ORDER.on(backend := call.backend)
        dense = plain or (grad.dtype == arrays[0].dtype and suits_fused_kernels([*arrays, grad]))
        # One kernel cannot be interrupted, but the others write one array after another.
        with nullcontext() if dense and backend != "generic" else uninterrupted():
            if dense:
                kernels.step(coefficients, grad, arrays)
            else:
                kernels.step_strided([coefficients], [0], [grad], [[a] for a in arrays], 1.0)
