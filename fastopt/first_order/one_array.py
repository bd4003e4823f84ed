"""What the step functions share: checking one tensor's arrays, and stepping them by a rule."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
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
from fastopt_kernels.interface.first_order import FIRST_ORDER
from fastopt_kernels.noise import step_key, tensor_keys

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
        return
    if are_plain_on_device([grad, *written]) and backend_for(on_device=True) == "cuda":
        FIRST_ORDER.on("cuda").step(rule.coefficients(lr, number, grad.dtype), grad, written)
        return
    if (views := as_plain_bfloat16(grad, written)) and backend_for(on_device=False) == "cpu":
        keys = _rounding_keys(rule, step, seed, dict(zip(names, views[1:], strict=False)))
        coefficients, columns = rule.coefficients(lr, number, FLOAT32), [[v] for v in views]
        FIRST_ORDER.on("cpu").step_many([coefficients], [0], columns[0], columns[1:], 1.0, keys)
        return
    with Call(**{names[0]: written[0]}) as call:
        arrays: list[Array] = []
        for name, value in zip(names, written, strict=False):
            arrays.append(call.written(name, value, arrays[0] if arrays else None, narrow=True))
        param = arrays[0]
        grad = call.read("grad", grad, param, any_layout=call.would_tile(param), narrow=True)
        coefficients = rule.coefficients(lr, number, arithmetic_dtype(param.dtype))
        plain = are_plain(grad, arrays)  # As the views of PyTorch's tensors usually are.
        if not plain or grad.flags.owndata:  # If it is a copy, the original may still overlap.
            call.refuse_overlaps()
        keys = None
        if not plain and any_16_bit(arrays):
            keys = _rounding_keys(rule, step, seed, dict(zip(names, arrays, strict=False)))
        kernels = FIRST_ORDER.on(backend := call.backend)
        dense = plain or (share_dense_layout(param, arrays[1:]) and suits_dense_kernel(grad, param))
        # One kernel cannot be interrupted, but the others write one array after another.
        with nullcontext() if dense and backend != "generic" else uninterrupted():
            if not dense:
                key = 0 if keys is None else int(keys[0])
                kernels.step_strided(coefficients, grad, arrays, 1.0, key)
            elif keys is None and grad.itemsize > 2:
                kernels.step(coefficients, grad, arrays)
            else:
                kernels.step_many([coefficients], [0], [grad], [[a] for a in arrays], 1.0, keys)


def _rounding_keys(rule: Rule, step: int | None, seed: int, written: dict[str, Array]) -> Array:
    """The one tensor's `tensor_keys`, or a refusal of what cannot go with 16-bit arrays."""
    if step is None:
        raise ValueError("16-bit arrays need step, which keys their rounding; got None")
    for slot, name in zip(reversed(rule.slots()), reversed(written), strict=False):
        if slot.cancels and written[name].itemsize == 2:
            raise TypeError(
                f"{name} has dtype {dtype_name(written[name].dtype)}, which is too coarse for the "
                "variance that comes from it; it must be float32"
            )
        if slot.sums_squares:
            refuse_float16(name, written[name])
    return tensor_keys([step_key(seed, int(step))], [0], [0])


def check_momentum_buffer(momentum: float, momentum_buffer: object) -> None:
    if momentum and momentum_buffer is None:
        raise ValueError(f"momentum is {momentum}, so a momentum_buffer is needed; got None")
    if momentum_buffer is not None and not momentum:
        raise ValueError("a momentum_buffer was given, so momentum must be above 0; got 0")
