"""Element-wise update rules, and the coefficients of each.

A rule takes a gradient and some written arrays: the parameter, then its moments. The class of its
coefficients and the number of written arrays pick the formula. Coefficients are Python floats,
flags included, which a back end narrows to the arrays' dtype. Moments smaller than the least normal
number are stored as zero, since arithmetic on them is many times slower.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family

Coefficients: TypeAlias = tuple[float, ...]
Formula = TypeVar("Formula", bound=Callable[..., Any])


class MomentCoefficients(NamedTuple):
    """Writes (m, v), and no parameter. Each gain is one minus its beta."""

    beta1: float
    gain1: float
    beta2: float
    gain2: float


class AdamCoefficients(NamedTuple):
    """Writes (x, m, v), or (x, m, v, v_max) for AMSGrad."""

    sign: float  # Of the gradient: -1 ascends.
    weight_decay: float  # Coupled: it joins the gradient.
    shrink: float  # Decoupled: 1 - lr * weight_decay.
    beta1: float
    gain1: float
    beta2: float
    gain2: float
    step_size: float
    root_scale: float  # Multiplies the root of v, before eps is added.
    eps: float


class SGDCoefficients(NamedTuple):
    """Writes (x,), or (x, z) with momentum."""

    sign: float
    weight_decay: float
    lr: float
    momentum: float
    gain: float  # One minus the dampening.
    first_step: float  # If not zero, the buffer becomes the gradient.
    nesterov: float


class AdagradCoefficients(NamedTuple):
    """Writes (x, G). One eps is zero."""

    sign: float
    weight_decay: float
    lr: float
    eps_inside: float
    eps_outside: float


class YellowFinCoefficients(NamedTuple):
    """Writes (x, z, the running average of the gradient)."""

    average_gain: float
    clip: float  # Scales the gradient for the step, but not for the average.
    lr: float
    momentum: float


class FirstOrder(Protocol):
    """The arrays of a call have one dtype. Those of a tensor have one shape and one dense layout,
    except on `generic`, which takes any strides."""

    def step(self, coefficients: Coefficients, grad: Array, written: Sequence[Array]) -> None:
        """Apply a rule to one tensor."""

    def step_many(
        self,
        coefficients: Sequence[Coefficients],
        choices: Sequence[int],
        grads: Sequence[Array],
        written: Sequence[Sequence[Array]],
        grad_scale: float,
    ) -> None:
        """Apply one rule to one or more tensors, in one kernel call or launch.

        Tensor i has the gradient `grad_scale * grads[i]`, the arrays `written[role][i]`, and
        the coefficients `coefficients[choices[i]]`.
        """


FIRST_ORDER = Family[FirstOrder]("first_order")


class Formulas(dict[tuple[type, int], Callable[..., Any]]):
    """A back end's formulas, by the class of their coefficients and the count of written arrays."""

    def of(self, coefficients: type) -> Callable[[Formula], Formula]:
        """Register `formula(c, g, *written)`, which returns the written arrays' new values."""

        def register(formula: Formula) -> Formula:
            self[coefficients, formula.__code__.co_argcount - 2] = formula
            return formula

        return register


def first_moment(coefficients: type) -> int:
    """The position, among a rule's written arrays, at which the moments begin."""
    return 0 if coefficients is MomentCoefficients else 1


def split_scale(scale: float) -> tuple[float, float]:
    """Two factors to apply in turn, since a clip factor can be too small for float32 to hold."""
    power_of_two = math.ldexp(1.0, math.frexp(scale)[1] // 2)
    return power_of_two, scale / power_of_two


if TYPE_CHECKING:
    from fastopt_kernels.cpu import first_order as cpu
    from fastopt_kernels.cuda import first_order as cuda
    from fastopt_kernels.generic import first_order as generic

    _BACK_ENDS: tuple[FirstOrder, ...] = (generic, cpu, cuda)
