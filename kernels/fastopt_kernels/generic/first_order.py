"""Element-wise update rules, as the shared formulas on whole arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.formulas.first_order import apply
from fastopt_kernels.interface.first_order import Coefficients, split_scale


@ieee_silently
def step(coefficients: Any, grad: Array, written: Sequence[Array], grad_scale: float = 1.0) -> None:
    grad = grad.astype(written[0].dtype, copy=False)
    first, second = split_scale(grad_scale)
    values = apply(coefficients, grad if grad_scale == 1 else grad * first * second, written)
    least_normal = float(np.finfo(grad.dtype).smallest_normal)
    for position, (array, value) in enumerate(zip(written, values, strict=True)):
        if position >= coefficients.first_slot:
            value = namespace(array).where(abs(value) < least_normal, 0, value)
        array[...] = value


def step_many(
    coefficients: Sequence[Coefficients],
    choices: Sequence[int],
    grads: Sequence[Array],
    written: Sequence[Sequence[Array]],
    grad_scale: float,
) -> None:
    for choice, grad, *arrays in zip(choices, grads, *written, strict=True):
        step(coefficients[choice], grad, arrays, grad_scale)


step_strided = step
