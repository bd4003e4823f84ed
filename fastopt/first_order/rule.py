"""What an update rule is, and how one steps a single array."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import Any, Protocol, Self, TypeVar

import numpy as np

from fastopt import _checks
from fastopt._backend import backend_for
from fastopt._intake import FLOATS, Call, are_plain
from fastopt_kernels.arrays import Array, is_aligned, is_dense, same_layout
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients

_ROUNDS_TO_ZERO = {dtype: float(np.finfo(dtype).smallest_subnormal) / 2 for dtype in FLOATS}


class Stepper(Protocol):
    def coefficients(self, lr: float, step: int, dtype: np.dtype[Any]) -> Coefficients:
        """What the kernel needs for a parameter's step number `step`, counting from 1."""


class Rule(Stepper, Protocol):
    """A rule's settings, as a NamedTuple whose fields are the optimizer's keywords."""

    def checked(self) -> Self:
        """These settings as plain Python values, or a refusal."""

    def moments(self) -> dict[str, float]:
        """The name and the starting value of each array that is kept beside a parameter."""

    def _asdict(self) -> dict[str, Any]: ...


AnyRule = TypeVar("AnyRule", bound=Rule)


def usable_eps(eps: float, dtype: np.dtype[Any]) -> float:
    """Refuse an epsilon that would not keep a zero gradient from giving 0/0."""
    if eps <= _ROUNDS_TO_ZERO[dtype]:
        raise ValueError(f"eps is {eps:g}, which rounds to zero in {dtype}; it must be larger")
    return eps


def suits_fused_kernels(written: Sequence[Array]) -> bool:
    """Whether one tensor's arrays can all be walked as one flat range."""
    first = written[0]
    if not is_dense(first):
        return False
    return all(same_layout(first, array) and is_aligned(array) for array in written[1:])


def checked_rule(rule_type: type[AnyRule], *settings: Any) -> AnyRule:
    """`rule_type(*settings).checked()`, remembered, as it costs more than a small step."""
    try:
        rule = _checked_constants(rule_type, *settings)
    except TypeError:  # A setting is unhashable, or is about to be refused again.
        rule = None
    return rule or rule_type(*settings).checked()


@lru_cache(maxsize=64, typed=True)
def _checked_constants(rule_type: Any, *settings: Any) -> Any:
    """None unless all are constants: a tensor, say, is hashable, yet can change."""
    leaves = chain.from_iterable(s if type(s) is tuple else (s,) for s in settings)
    constant = all(leaf is None or isinstance(leaf, (float, int, str)) for leaf in leaves)
    return rule_type(*settings).checked() if constant else None


def step_array(
    rule: Stepper, lr: float, step: int, grad: Any, written: list[Any], names: Sequence[str]
) -> None:
    """Check one tensor's arrays and step them. `names` are those of the written arguments."""
    if not (type(lr) is float and type(step) is int and 0 <= lr < math.inf and step > 0):
        lr, step = _checks.number("lr", lr, at_least=0), _checks.count("step", step)
    if are_plain([grad, *written]):
        kernels = FIRST_ORDER.on(backend_for(on_device=False))
        kernels.step(rule.coefficients(lr, step, grad.dtype), grad, written)
        return
    with Call(**{names[0]: written[0]}) as call:
        arrays: list[Array] = []
        for name, value in zip(names, written, strict=False):
            arrays.append(call.written(name, value, arrays[0] if arrays else None))
        grad = call.read("grad", grad, arrays[0])
        coefficients = rule.coefficients(lr, step, grad.dtype)
        call.refuse_overlaps()
        backend = call.backend if suits_fused_kernels(arrays) else "generic"
        FIRST_ORDER.on(backend).step(coefficients, grad, arrays)
