"""Element-wise update rules, as the shared formulas on whole arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.formulas.first_order import apply
from fastopt_kernels.generic.rounding import noise_for, store, widened
from fastopt_kernels.interface.first_order import Coefficients, split_scale


def step(
    coefficients: Coefficients, grad: Array, written: Sequence[Array], key: int | None = None
) -> None:
    step_strided(coefficients, grad, written, 1.0, key or 0)


@ieee_silently
def step_strided(
    coefficients: Any, grad: Array, written: Sequence[Array], grad_scale: float = 1.0, key: int = 0
) -> None:
    before = list(map(widened, written))
    grad = widened(grad).astype(before[0].dtype, copy=False)
    first, second = split_scale(grad_scale)
    values = apply(coefficients, grad if grad_scale == 1 else grad * first * second, before)
    least_normal = float(np.finfo(grad.dtype).smallest_normal)
    for role, (array, value) in enumerate(zip(written, values, strict=True)):
        if role >= coefficients.first_slot:
            value = namespace(array).where(abs(value) < least_normal, 0, value)
        store(array, value, noise_for(array, key, role) if array.itemsize == 2 else None)


def step_many(
    coefficients: Sequence[Coefficients],
    choices: Sequence[int],
    grads: Sequence[Array],
    written: Sequence[Sequence[Array]],
    grad_scale: float,
    keys: Array | None = None,
) -> None:
    for i, (choice, grad, *arrays) in enumerate(zip(choices, grads, *written, strict=True)):
        key = 0 if keys is None else int(keys[i])
        step_strided(coefficients[choice], grad, arrays, grad_scale, key)
