"""The passes over a layer's matrices that K-BFGS makes between its matrix products.

Each kernel also checks what it wrote. If any of it is infinite or NaN it sets `fault`, an int32
array of one element, to 1, and otherwise leaves it alone. A device thus need not be waited for
until many kernels have run.

A layer's matrices have the bias as their last column, but the caller may keep weights and bias in
two arrays. So `block` is either of those, as a matrix, and `offset` is the column where it starts.
A block may have the other float width, and but for `cuda` any strides. All else is in C order,
but for `gradient` on the host. `gram` and `direction` may end in columns of padding.
"""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from fastopt_kernels.arrays import Array, ieee_silently
from fastopt_kernels.interface import Family


class Blend(NamedTuple):
    """The coefficients of keep · average + gain · total + extra_gain · extra, in one dtype.

    Attributes:
        tiny: The smallest normal number. A smaller result is stored as zero.
    """

    keep: Any
    gain: Any
    extra_gain: Any
    tiny: Any


@ieee_silently
def blend(dtype: DTypeLike, *, keep: float, gain: float, extra_gain: float) -> Blend:
    """Narrow coefficients that were formed in float64."""
    narrow: Any = np.dtype(dtype).type
    return Blend(narrow(keep), narrow(gain), narrow(extra_gain), np.finfo(narrow).tiny)


class KBFGSKernels(Protocol):
    def column_means(self, rows: Array, means: Array, fault: Array) -> None:
        """Write the mean of (B, k) rows, with B >= 1, into k float64 numbers."""

    def average_inputs(
        self, new: Array, old: Array, gram: Array, means: Array, c: Blend, fault: Array
    ) -> None:
        """Fold a batch into the (n, n) second moment of a layer's inputs. `new` may be `old`.

        The leading (k, k) corner becomes keep · old + gain · gram. With a bias n is k + 1, and
        the last row and column become keep · old + extra_gain · means, from n float64 means.
        """

    def average_gradient(
        self,
        new: Array,
        old: Array,
        offset: int,
        gradient: Array,
        block: Array,
        c: Blend,
        fault: Array,
    ) -> None:
        """In the block's columns, new = keep · old + gain · gradient + extra_gain · block."""

    def descend(self, block: Array, direction: Array, offset: int, lr: Any, fault: Array) -> None:
        """Subtract lr, in the direction's dtype, times the block's columns of the direction."""


KBFGS_KERNELS = Family[KBFGSKernels]("kbfgs")
