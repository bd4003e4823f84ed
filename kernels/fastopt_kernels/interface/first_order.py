"""Element-wise update rules.

A call's coefficients are a formula of `formulas/first_order.py`, filled in with Python floats,
flags included, which a back end narrows to the arithmetic's dtype. The written arrays are the
parameter and then its slots. Values in slots smaller than the least normal number are stored as
zero, since arithmetic on them is many times slower.

Where the arithmetic is in float32, any written array may be stored in 16 bits, and so may any
gradient. Results are then rounded stochastically, by the tensor's key (see `noise.py`).
"""

import functools
import math
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family

Coefficients: TypeAlias = tuple[float, ...]


class FirstOrder(Protocol):
    """A tensor's arrays have one shape and one dense layout: C order, if any is to be rounded."""

    def step(
        self,
        coefficients: Coefficients,
        grad: Array,
        written: Sequence[Array],
        key: int | None = None,
    ) -> None:
        """Apply a rule to one tensor. Its arrays share a dtype, unless it has a `key`.

        It must have one if any array is 16-bit, the gradient included.
        """

    def step_many(
        self,
        coefficients: Sequence[Coefficients],
        choices: Sequence[int],
        grads: Sequence[Array],
        written: Sequence[Sequence[Array]],
        grad_scale: float,
        keys: Array | None = None,
    ) -> None:
        """Apply one rule to one or more tensors, in one kernel call or launch.

        Tensor i has the gradient `grad_scale * grads[i]`, the arrays `written[role][i]`, and
        the coefficients `coefficients[choices[i]]`. The arrays of a role share a dtype: a 16-bit
        one, or the arithmetic's. `keys`, a host array, is given exactly if any is to be rounded.
        """

    def step_strided(
        self,
        coefficients: Coefficients,
        grad: Array,
        written: Sequence[Array],
        grad_scale: float = 1.0,
        key: int = 0,
    ) -> None:
        """`step_many` for one tensor of any strides, and a gradient of any float type."""


FIRST_ORDER = Family[FirstOrder]("first_order")


@functools.lru_cache(maxsize=1)  # Strided tensors each ask for the same.
def split_scale(scale: float) -> tuple[float, float]:
    """Two factors to apply in turn, since a clip factor can be too small for float32 to hold."""
    power_of_two = math.ldexp(1.0, math.frexp(scale)[1] // 2)
    return power_of_two, scale / power_of_two
