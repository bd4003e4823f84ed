"""Cases for each first-order formula, on one tensor and on several, of n elements in all."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from fastopt_kernels.dtypes import BFLOAT16, FLOAT16
from fastopt_kernels.formulas.first_order import FORMULAS, adam, amsgrad
from fastopt_kernels.interface.first_order import Coefficients, FirstOrder
from fastopt_kernels.selfcheck import Inputs, SelfCheck, case

_SHAPES = [(3, 1400), (0,), (), (300,)]


def _coefficients(formula: Any, make: Inputs) -> Coefficients:
    values = make.rng.uniform(0.1, 0.9, len(formula._fields)).tolist()
    coefficients: Coefficients = formula(*values)
    return coefficients


def _role_scales(formula: Any) -> list[int]:
    """A mean square stays well above any squared mean, or their difference is all rounding."""
    code = formula.function.__code__
    return [100 if role == "v" else 1 for role in code.co_varnames[2 : code.co_argcount]]


def _step(formula: Any, kernels: FirstOrder, make: Inputs) -> object:
    written = [make.positive(4200, scale=scale) for scale in _role_scales(formula)]
    kernels.step(_coefficients(formula, make), make.normal(4200), written)
    return written


def _step_many(formula: Any, choices: list[int], kernels: FirstOrder, make: Inputs) -> object:
    coefficients = [_coefficients(formula, make) for _ in set(choices)]
    grads, scales = [make.normal(*shape) for shape in _SHAPES], _role_scales(formula)
    written = [[make.positive(*shape, scale=scale) for shape in _SHAPES] for scale in scales]
    kernels.step_many(coefficients, choices, grads, written, 0.3)
    return written


def _cases_for(formula: Any) -> Iterator[SelfCheck]:
    name, moves = formula.__name__, f"{1 + 2 * len(_role_scales(formula))}n"
    yield SelfCheck("first_order", name, partial(_step, formula), moves)
    yield SelfCheck("first_order", f"{name}_many", partial(_step_many, formula, [0] * 4), moves)


@case(moves="9n")
def amsgrad_many_settings(kernels: FirstOrder, make: Inputs) -> object:
    return _step_many(amsgrad, [2, 1, 1, 0], kernels, make)


@case(moves="13n")
def step_strided(kernels: FirstOrder, make: Inputs) -> object:
    buffer, slots = make.normal(20, 600), [make.positive(20, 300) for _ in range(2)]
    grad = make.array(make.rng.random((300, 20)), "float64").T
    kernels.step_strided(_coefficients(adam, make), grad, [buffer[:, ::2], *slots], 0.3)
    return buffer, slots


@case(moves="7n, of 2 bytes")
def adam_bfloat16_many(kernels: FirstOrder, make: Inputs) -> object:
    grads, *written = ([make.sixteen_bit(BFLOAT16, *shape) for shape in _SHAPES] for _ in range(4))
    coefficients, keys = [_coefficients(adam, make)], np.arange(4) * 1_000_003
    kernels.step_many(coefficients, [0] * 4, grads, written, 0.3, keys)
    return written


@case(moves="7n, of 2 bytes")
def adam_float16_transposed(kernels: FirstOrder, make: Inputs) -> object:
    dtypes = FLOAT16, FLOAT16, BFLOAT16, BFLOAT16
    grad, *written = (make.sixteen_bit(dtype, 30, 70).T for dtype in dtypes)
    kernels.step_strided(_coefficients(adam, make), grad, written, 0.3, 12345)
    return written


CASES = [case for formula in FORMULAS for case in _cases_for(formula)]
