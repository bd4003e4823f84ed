"""The first-order rules. Every back end runs these same functions.

`generic` passes whole arrays, `cpu` SIMD vectors, and `cuda` single elements. So a formula branches
only on its coefficients, computes with no literal, and calls only the functions of this module, of
`squares.py` and of `elementwise.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from fastopt_kernels.arrays import Array
from fastopt_kernels.formulas.elementwise import constants, larger_sum, where
from fastopt_kernels.formulas.squares import add_square, less_square, over_root

Values = tuple[Array, ...]
Record = TypeVar("Record")

FORMULAS: list[Any] = []


def formula(
    coefficients: type[Record], *, first_slot: int = 1
) -> Callable[[Callable[..., Values]], type[Record]]:
    """Turn `function(c, g, *written)`, which returns the new values, into a record type.

    The type has the fields of `coefficients`, and tells a kernel which function to apply.

    Args:
        coefficients: The class of `c`, which several formulas may share.
        first_slot: How many of the written arguments come before the slots.
    """

    def define(function: Callable[..., Values]) -> type[Record]:
        members = {
            "__module__": function.__module__,
            "__slots__": (),
            "function": staticmethod(function),
            "first_slot": first_slot,
        }
        FORMULAS.append(record := type(function.__name__, (coefficients,), members))
        return record

    return define


def apply(c: Any, g: Array, written: Sequence[Array]) -> Values:
    """The new values by the formula that `c` is of. Compiled code makes the choice just once."""
    values: Values = c.function(c, g, *written)
    return values


def _decayed(c: Any, g: Array, x: Array) -> Array:
    """The gradient, negated for ascent, with coupled weight decay."""
    if c.sign > 0 and not c.weight_decay:
        return g
    return c.sign * g + c.weight_decay * x if c.weight_decay else c.sign * g


class MomentCoefficients(NamedTuple):
    beta1: float
    gain1: float  # One minus its beta.
    beta2: float
    gain2: float


class AdamCoefficients(NamedTuple):
    sign: float
    weight_decay: float
    shrink: float  # Decoupled decay: 1 - lr * weight_decay.
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    step_size: float
    root_scale: float  # Multiplies the root of v, before eps is added.
    eps: float


def _moments(c: Any, g: Array, m: Array, v: Array) -> Values:
    return c.beta1 * m + c.gain1 * g, add_square(c.beta2 * v, c.gain2, g)


def _adam_update(c: AdamCoefficients, x: Array, m: Array, v: Array) -> Array:
    return c.shrink * x - c.step_size * over_root(m, v, c.root_scale, c.eps)


@formula(MomentCoefficients, first_slot=0)
def adam_moments(c: MomentCoefficients, g: Array, m: Array, v: Array) -> Values:
    return _moments(c, g, m, v)


@formula(AdamCoefficients)
def adam(c: AdamCoefficients, g: Array, x: Array, m: Array, v: Array) -> Values:
    m, v = _moments(c, _decayed(c, g, x), m, v)
    return _adam_update(c, x, m, v), m, v


@formula(AdamCoefficients)
def amsgrad(c: AdamCoefficients, g: Array, x: Array, m: Array, v: Array, v_max: Array) -> Values:
    m, v = _moments(c, _decayed(c, g, x), m, v)
    v_max = larger_sum(v, v_max)
    return _adam_update(c, x, m, v_max), m, v, v_max


class SGDCoefficients(NamedTuple):
    sign: float
    weight_decay: float
    lr: float
    momentum: float
    gain: float  # One minus the dampening.
    first_step: float  # If not zero, the buffer becomes the gradient.
    nesterov: float
    lr_momentum: float  # Their product, which the back ends would each round in their own way.


@formula(SGDCoefficients)
def sgd(c: SGDCoefficients, g: Array, x: Array) -> Values:
    return (x - c.lr * _decayed(c, g, x),)


@formula(SGDCoefficients)
def sgd_momentum(c: SGDCoefficients, g: Array, x: Array, z: Array) -> Values:
    g = _decayed(c, g, x)
    z = g if c.first_step else c.momentum * z + c.gain * g
    if c.nesterov and c.lr < constants(g).one:  # The sum could overflow before lr shrinks it.
        return x - (c.lr * g + c.lr_momentum * z), z
    return x - c.lr * (g + c.momentum * z if c.nesterov else z), z


class AdagradCoefficients(NamedTuple):
    sign: float
    weight_decay: float
    lr: float
    eps_inside: float  # One of the two is zero.
    eps_outside: float


@formula(AdagradCoefficients)
def adagrad(c: AdagradCoefficients, g: Array, x: Array, total: Array) -> Values:
    g, one = _decayed(c, g, x), constants(g).one
    total = add_square(total, one, g)
    inside = add_square(total, c.eps_inside, one) if c.eps_inside else total
    return x - c.lr * over_root(g, inside, one, c.eps_outside), total


class RMSpropCoefficients(NamedTuple):
    sign: float
    weight_decay: float
    lr: float
    alpha: float
    gain: float  # One minus alpha.
    eps: float
    momentum: float


def _over_root_mean_square(c: RMSpropCoefficients, g: Array, v: Array) -> Values:
    v = add_square(c.alpha * v, c.gain, g)
    return over_root(g, v, constants(g).one, c.eps), v


def _over_deviation(c: RMSpropCoefficients, g: Array, v: Array, m: Array) -> Values:
    v, m = add_square(c.alpha * v, c.gain, g), c.alpha * m + c.gain * g
    return over_root(g, less_square(v, m), constants(g).one, c.eps), v, m


@formula(RMSpropCoefficients)
def rmsprop(c: RMSpropCoefficients, g: Array, x: Array, v: Array) -> Values:
    direction, v = _over_root_mean_square(c, _decayed(c, g, x), v)
    return x - c.lr * direction, v


@formula(RMSpropCoefficients)
def rmsprop_momentum(c: RMSpropCoefficients, g: Array, x: Array, v: Array, z: Array) -> Values:
    direction, v = _over_root_mean_square(c, _decayed(c, g, x), v)
    z = c.momentum * z + direction
    return x - c.lr * z, v, z


@formula(RMSpropCoefficients)
def centered_rmsprop(c: RMSpropCoefficients, g: Array, x: Array, v: Array, m: Array) -> Values:
    direction, v, m = _over_deviation(c, _decayed(c, g, x), v, m)
    return x - c.lr * direction, v, m


@formula(RMSpropCoefficients)
def centered_momentum(
    c: RMSpropCoefficients, g: Array, x: Array, v: Array, z: Array, m: Array
) -> Values:
    direction, v, m = _over_deviation(c, _decayed(c, g, x), v, m)
    z = c.momentum * z + direction
    return x - c.lr * z, v, z, m


class LionCoefficients(NamedTuple):
    shrink: float  # Decoupled decay: 1 - lr * weight_decay.
    lr: float
    beta1: float
    gain1: float  # One minus its beta, negated for ascent.
    beta2: float
    gain2: float


@formula(LionCoefficients)
def lion(c: LionCoefficients, g: Array, x: Array, m: Array) -> Values:
    blend, zero = c.beta1 * m + c.gain1 * g, constants(g).zero
    move = where(blend > zero, c.lr, where(blend < zero, -c.lr, blend))  # 0 and NaN stay so.
    return c.shrink * x - move, c.beta2 * m + c.gain2 * g


class YellowFinCoefficients(NamedTuple):
    average_gain: float
    clip: float  # Scales the gradient for the step, but not for the average.
    lr: float
    momentum: float
    moderate: float  # Zero if the gradient is so large that g − average could overflow.


@formula(YellowFinCoefficients)
def yellowfin(c: YellowFinCoefficients, g: Array, x: Array, z: Array, average: Array) -> Values:
    z = c.momentum * z + c.clip * g
    if c.moderate:  # In this form a constant gradient is its own average, however the gain rounds.
        return x - c.lr * z, z, average + c.average_gain * (g - average)
    return x - c.lr * z, z, (average - c.average_gain * average) + c.average_gain * g
