"""What the step functions share: checking one tensor's arrays, and stepping them by a rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._backend import backend_for
from fastopt._intake import (
    Call,
    are_plain,
    are_plain_on_device,
    as_plain_bfloat16,
    suits_dense_kernel,
)
from fastopt.first_order.rule import Rule
from fastopt.first_order.storage import any_16_bit, checked_seed, refuse_float16
from fastopt.first_order.tensors import share_dense_layout
from fastopt_kernels.arrays import Array
from fastopt_kernels.dtypes import FLOAT32, arithmetic_dtype, dtype_name
from fastopt_kernels.interface.first_order import FIRST_ORDER, Coefficients
from fastopt_kernels.noise import step_key, tensor_key

_LATER_STEP = 2  # Stands for a step whose number was not given. Only the first can be special.


def step_array(
    rule: Rule,
    lr: float,
    step: int | None,
    grad: Any,
    written: list[Any],
    names: Sequence[str],
    seed: int,
) -> None:
    """Check one tensor's arrays and step them. `names` are those of the written arguments."""
    number = _LATER_STEP if step is None else step
    if not (type(lr) is float and type(number) is int and 0 <= lr < math.inf and number > 0):
        lr, number = _checks.number("lr", lr, at_least=0), _checks.count("step", number)
    if type(seed) is not int or seed:
        seed = checked_seed("seed", seed)
    if are_plain(grad, written) and backend_for(on_device=False) == "cpu":
        FIRST_ORDER.on("cpu").step(rule.coefficients(lr, number, grad.dtype), grad, written)
    elif (views := as_plain_bfloat16(grad, written)) and backend_for(on_device=False) == "cpu":
        grad, *arrays = views
        key = _rounding_key(rule, step, seed, arrays, names)
        FIRST_ORDER.on("cpu").step(rule.coefficients(lr, number, FLOAT32), grad, arrays, key)
    elif are_plain_on_device([grad, *written]) and backend_for(on_device=True) == "cuda":
        FIRST_ORDER.on("cuda").step(rule.coefficients(lr, number, grad.dtype), grad, written)
    else:
        with Call(**{names[0]: written[0]}) as call:
            arrays = [param := call.written(names[0], written[0], narrow=True)]
            for name, slot in zip(names[1:], written[1:], strict=False):
                arrays.append(call.written(name, slot, param, narrow=True))
            grad = call.read("grad", grad, param, any_layout=call.would_tile(param), narrow=True)
            coefficients = rule.coefficients(lr, number, arithmetic_dtype(param.dtype))
            key = _rounding_key(rule, step, seed, arrays, names) if any_16_bit(arrays) else 0
            _step_in_any_layout(call, coefficients, grad, arrays, key)


def _step_in_any_layout(
    call: Call, coefficients: Coefficients, grad: Array, arrays: list[Array], key: int
) -> None:
    param, plain = arrays[0], are_plain(grad, arrays)  # As views of PyTorch's tensors usually are.
    if not plain or grad.flags.owndata:  # If it is a copy, the original may still overlap.
        call.refuse_overlaps()
    dense = plain or (share_dense_layout(param, arrays[1:]) and suits_dense_kernel(grad, param))
    kernels = FIRST_ORDER.on(backend := call.backend)
    if dense and backend != "generic":
        is_wide = plain or not any_16_bit([grad, *arrays])
        kernels.step(coefficients, grad, arrays, None if is_wide else key)
    else:
        with uninterrupted():  # These may write one array after another.
            kernels.step_strided(coefficients, grad, arrays, 1.0, key)


def _rounding_key(
    rule: Rule, step: int | None, seed: int, arrays: list[Array], names: Sequence[str]
) -> int:
    """The tensor's key, or a refusal of what cannot go with 16-bit arrays."""
    if step is None:
        raise ValueError("16-bit arrays need step, which keys their rounding; got None")
    slots = rule.slots()
    for index, slot in enumerate(slots, start=len(arrays) - len(slots)):
        name, moments = names[index], arrays[index]
        if slot.cancels and moments.itemsize == 2:
            raise TypeError(
                f"{name} has dtype {dtype_name(moments.dtype)}, which is too coarse for the "
                "variance that comes from it; it must be float32"
            )
        if slot.sums_squares:
            refuse_float16(name, moments)
    return tensor_key(step_key(seed, int(step)), 0)


def check_momentum_buffer(momentum: float, momentum_buffer: object) -> None:
    if momentum and momentum_buffer is None:
        raise ValueError(f"momentum is {momentum}, so a momentum_buffer is needed; got None")
    if momentum_buffer is not None and not momentum:
        raise ValueError("a momentum_buffer was given, so momentum must be above 0; got 0")
