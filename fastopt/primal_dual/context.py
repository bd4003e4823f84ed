"""Where a problem, or one part of it, is being solved."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt._intake import Call
from fastopt_kernels.arrays import Array, to_host
from fastopt_kernels.interface.groups import GROUPS, Groups
from fastopt_kernels.interface.products import PRODUCTS, Products


class Subset(NamedTuple):
    """Which of a vector's `total` elements are held here. `indices` is on the host."""

    total: int
    indices: Array

    @classmethod
    def whole(cls, total: int) -> Subset:
        return cls(total, np.arange(total))


@dataclass(frozen=True)
class Context:
    """A device, its kernels, and the way to the problem's other parts.

    Attributes:
        add_up: Sums a host array over all parts, which must all call it at the same point.
    """

    xp: Any
    products: Products
    groups: Groups
    add_up: Callable[[Array], Array]

    @classmethod
    def of(cls, call: Call, add_up: Callable[[Array], Array] = lambda alone: alone) -> Context:
        return cls(call.xp, call.kernels(PRODUCTS), call.kernels(GROUPS), add_up)

    def dots(self, *pairs: tuple[Array, Array]) -> list[float]:
        """Inner products over all parts, for one wait on the device and one on the network."""
        if self.xp is np:
            # Not `@`, whose bits depend on the number of BLAS's threads.
            here = np.array([np.einsum("i,i", first, second) for first, second in pairs])
        else:
            here = to_host(self.xp.stack([(first * second).sum() for first, second in pairs]))
        totals: list[float] = self.add_up(here).tolist()
        return totals
