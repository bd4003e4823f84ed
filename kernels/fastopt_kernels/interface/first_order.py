"""Element-wise update rules.

A call's coefficients are a formula of `formulas/first_order.py`, filled in with Python floats,
flags included, which a back end narrows to the arrays' dtype. The written arrays are the
parameter and then its slots. Values in slots smaller than the least normal number are stored as
zero, since arithmetic on them is many times slower.
"""

import functools
import math
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family

Coefficients: TypeAlias = tuple[float, ...]


class FirstOrder(Protocol):
    """The arrays of a call have one dtype, and those of a tensor one shape and one dense layout."""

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

    def step_strided(
        self,
        coefficients: Coefficients,
        grad: Array,
        written: Sequence[Array],
        grad_scale: float = 1.0,
    ) -> None:
        """`step` for arrays of any strides, and a gradient of either float type."""


FIRST_ORDER = Family[FirstOrder]("first_order")


@functools.lru_cache(maxsize=1)  # Strided tensors each ask for the same.
def split_scale(scale: float) -> tuple[float, float]:
    """Two factors to apply in turn, since a clip factor can be too small for float32 to hold."""
    power_of_two = math.ldexp(1.0, math.frexp(scale)[1] // 2)
    return power_of_two, scale / power_of_two
