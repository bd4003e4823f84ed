"""The first-order rules for one element. The CUDA back end compiles these same functions.

So that both can, a formula calls no helper and takes every constant from its coefficients: a
literal would widen float32 to float64. It compares instead of calling `max`, which treats NaN
differently on a GPU.
"""

from __future__ import annotations

from math import sqrt

from fastopt_kernels.interface.first_order import (
    AdagradCoefficients,
    AdamCoefficients,
    Formulas,
    MomentCoefficients,
    SGDCoefficients,
    YellowFinCoefficients,
)

Values = tuple[float, ...]
FORMULAS = Formulas()


@FORMULAS.of(MomentCoefficients)
def adam_moments(c: MomentCoefficients, g: float, m: float, v: float) -> Values:
    return c.beta1 * m + c.gain1 * g, c.beta2 * v + c.gain2 * g * g


@FORMULAS.of(AdamCoefficients)
def adam(c: AdamCoefficients, g: float, x: float, m: float, v: float) -> Values:
    g = c.sign * g + c.weight_decay * x if c.weight_decay else c.sign * g
    m = c.beta1 * m + c.gain1 * g
    v = c.beta2 * v + c.gain2 * g * g
    return c.shrink * x - c.step_size * (m / (sqrt(v) * c.root_scale + c.eps)), m, v


@FORMULAS.of(AdamCoefficients)
def amsgrad(c: AdamCoefficients, g: float, x: float, m: float, v: float, v_max: float) -> Values:
    g = c.sign * g + c.weight_decay * x if c.weight_decay else c.sign * g
    m = c.beta1 * m + c.gain1 * g
    v = c.beta2 * v + c.gain2 * g * g
    v_max = v if (v > v_max) | (v != v) else v_max
    return c.shrink * x - c.step_size * (m / (sqrt(v_max) * c.root_scale + c.eps)), m, v, v_max


@FORMULAS.of(SGDCoefficients)
def sgd(c: SGDCoefficients, g: float, x: float) -> Values:
    g = c.sign * g + c.weight_decay * x if c.weight_decay else c.sign * g
    return (x - c.lr * g,)


@FORMULAS.of(SGDCoefficients)
def sgd_momentum(c: SGDCoefficients, g: float, x: float, z: float) -> Values:
    g = c.sign * g + c.weight_decay * x if c.weight_decay else c.sign * g
    z = g if c.first_step else c.momentum * z + c.gain * g
    return x - c.lr * (g + c.momentum * z if c.nesterov else z), z


@FORMULAS.of(AdagradCoefficients)
def adagrad(c: AdagradCoefficients, g: float, x: float, squares: float) -> Values:
    g = c.sign * g + c.weight_decay * x if c.weight_decay else c.sign * g
    squares = squares + g * g
    return x - c.lr * (g / (sqrt(squares + c.eps_inside) + c.eps_outside)), squares


@FORMULAS.of(YellowFinCoefficients)
def yellowfin(c: YellowFinCoefficients, g: float, x: float, z: float, average: float) -> Values:
    z = c.momentum * z + c.clip * g
    # In this form a constant gradient is its own average, however the gain was rounded.
    return x - c.lr * z, z, average + c.average_gain * (g - average)
