"""Element-wise update rules."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.interface.first_order import (
    AdagradCoefficients,
    AdamCoefficients,
    Coefficients,
    Formulas,
    MomentCoefficients,
    SGDCoefficients,
    YellowFinCoefficients,
    first_moment,
    split_scale,
)

Arrays = tuple[Array, ...]
FORMULAS = Formulas()


@FORMULAS.of(MomentCoefficients)
def adam_moments(c: MomentCoefficients | AdamCoefficients, g: Array, m: Array, v: Array) -> Arrays:
    return c.beta1 * m + c.gain1 * g, c.beta2 * v + c.gain2 * g * g


@FORMULAS.of(AdamCoefficients)
def adam(c: AdamCoefficients, g: Array, x: Array, m: Array, v: Array) -> Arrays:
    m, v = adam_moments(c, _decayed(c, g, x), m, v)
    return _adam_move(c, x, m, v), m, v


@FORMULAS.of(AdamCoefficients)
def amsgrad(c: AdamCoefficients, g: Array, x: Array, m: Array, v: Array, v_max: Array) -> Arrays:
    m, v = adam_moments(c, _decayed(c, g, x), m, v)
    v_max = namespace(x).maximum(v_max, v)
    return _adam_move(c, x, m, v_max), m, v, v_max


@FORMULAS.of(SGDCoefficients)
def sgd(c: SGDCoefficients, g: Array, x: Array) -> Arrays:
    return (x - c.lr * _decayed(c, g, x),)


@FORMULAS.of(SGDCoefficients)
def sgd_momentum(c: SGDCoefficients, g: Array, x: Array, z: Array) -> Arrays:
    g = _decayed(c, g, x)
    z = g if c.first_step else c.momentum * z + c.gain * g
    return x - c.lr * (g + c.momentum * z if c.nesterov else z), z


@FORMULAS.of(AdagradCoefficients)
def adagrad(c: AdagradCoefficients, g: Array, x: Array, squares: Array) -> Arrays:
    g = _decayed(c, g, x)
    squares = squares + g * g
    return x - c.lr * (g / (namespace(x).sqrt(squares + c.eps_inside) + c.eps_outside)), squares


@FORMULAS.of(YellowFinCoefficients)
def yellowfin(c: YellowFinCoefficients, g: Array, x: Array, z: Array, average: Array) -> Arrays:
    z = c.momentum * z + c.clip * g
    return x - c.lr * z, z, average + c.average_gain * (g - average)


def _decayed(
    c: AdamCoefficients | SGDCoefficients | AdagradCoefficients, g: Array, x: Array
) -> Array:
    return c.sign * g + c.weight_decay * x if c.weight_decay else c.sign * g


def _adam_move(c: AdamCoefficients, x: Array, m: Array, v: Array) -> Array:
    return c.shrink * x - c.step_size * (m / (namespace(x).sqrt(v) * c.root_scale + c.eps))


@ieee_silently
def step(coefficients: Coefficients, grad: Array, written: Sequence[Array]) -> None:
    rule = type(coefficients)
    values = FORMULAS[rule, len(written)](coefficients, grad, *written)
    least_normal = float(np.finfo(grad.dtype).smallest_normal)
    for position, (array, value) in enumerate(zip(written, values, strict=True)):
        if position >= first_moment(rule):
            value = namespace(array).where(abs(value) < least_normal, 0, value)
        array[...] = value


@ieee_silently
def step_many(
    coefficients: Sequence[Coefficients],
    choices: Sequence[int],
    grads: Sequence[Array],
    written: Sequence[Sequence[Array]],
    grad_scale: float,
) -> None:
    first, second = split_scale(grad_scale)
    for choice, grad, *arrays in zip(choices, grads, *written, strict=True):
        step(coefficients[choice], grad if grad_scale == 1 else grad * first * second, arrays)
