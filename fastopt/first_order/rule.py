"""What an update rule is, and how one steps a single array."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, Self

import numpy as np

from fastopt import _checks
from fastopt._backend import backend_for
from fastopt._intake import FLOATS, Call, are_plain
from fastopt_kernels.arrays import Array, is_aligned, is_dense, same_layout
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients

_ROUNDS_TO_ZERO = {dtype: float(np.finfo(dtype).smallest_subnormal) / 2 for dtype in FLOATS}


class Rule(Protocol):
    """A rule's settings, as a NamedTuple whose fields are the optimizer's keywords."""

    def checked(self) -> Self:
        """These settings as plain Python values, or a refusal."""

    def moments(self) -> dict[str, float]:
        """The name and the starting value of each array that is kept beside a parameter."""

    def coefficients(self, lr: float, step: int, dtype: np.dtype[Any]) -> Coefficients:
        """What the kernel needs for a parameter's step number `step`, counting from 1."""

    def _asdict(self) -> dict[str, Any]: ...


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


def coefficients_of(rule: Rule, lr: float, step: int) -> Callable[[np.dtype[Any]], Coefficients]:
    """Check a step function's scalar arguments, and leave only the dtype to be given."""
    lr, step = _checks.number("lr", lr, at_least=0), _checks.count("step", step)
    return partial(rule.checked().coefficients, lr, step)


def step_array(
    coefficients_for: Callable[[np.dtype[Any]], Coefficients], grad: Any, written: dict[str, Any]
) -> None:
    """Check one tensor's arrays, given by their arguments' names, and step them."""
    arrays: list[Array] = list(written.values())
    if are_plain((grad, *arrays)):
        kernels = FIRST_ORDER.on(backend_for(on_device=False))
        kernels.step(coefficients_for(grad.dtype), grad, arrays)
        return
    with Call(**written) as call:
        arrays = []
        for name, value in written.items():
            arrays.append(call.written(name, value, arrays[0] if arrays else None))
        grad = call.read("grad", grad, arrays[0])
        coefficients = coefficients_for(grad.dtype)
        call.refuse_overlaps()
        backend = call.backend if suits_fused_kernels(arrays) else "generic"
        FIRST_ORDER.on(backend).step(coefficients, grad, arrays)
