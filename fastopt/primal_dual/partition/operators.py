"""A part of A, or of D, that acts as the whole does by talking to the other parts."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.operators import Design, ElementMask, Operator, SparseMatrix
from fastopt.primal_dual.partition.layout import Halo, Part
from fastopt_kernels.arrays import Array, to_host

Swap = Callable[[dict[int, Array]], dict[int, Array]]
"""Sends host arrays to the parts that their keys name, and gives those that arrive, by sender."""


class ColumnBlock(Design):
    """Some columns of A. Ax = Σ A_j·x_j is summed over the parts, and then A_jᵀy is local."""

    def __init__(self, block: Design) -> None:
        self.block = block
        self.context, self.rows, self.columns = block.context, block.rows, block.columns

    def apply(self, x: Array) -> Array:
        return self.context.xp.asarray(self.context.add_up(to_host(self.block.apply(x))))

    def adjoint(self, y: Array) -> Array:
        return self.block.adjoint(y)

    def thinned(self, mask: ElementMask) -> ColumnBlock:
        return ColumnBlock(self.block.thinned(mask))

    def take_rows(self, kept: Array) -> ColumnBlock:
        return ColumnBlock(self.block.take_rows(kept))


class RowBlock(Operator):
    """Some rows of D, which borrow the few variables that they touch in other parts.

    Args:
        block: The rows, over this part's variables and then its ghosts.
    """

    def __init__(self, block: Operator, columns: Subset, halo: Halo, swap: Swap) -> None:
        self.block, self.halo, self.swap = block, halo, swap
        self.context, self.rows, self.columns = block.context, block.rows, columns
        self._lends = {part: self.context.xp.asarray(places) for part, places in halo.lends.items()}

    def apply(self, x: Array) -> Array:
        xp = self.context.xp
        arrived = self.swap({part: to_host(x[places]) for part, places in self._lends.items()})
        ghosts = [xp.asarray(arrived[part]) for part in self.halo.borrows]
        return self.block.apply(xp.concatenate([x, *ghosts]))

    def adjoint(self, y: Array) -> Array:
        sums, own = self.block.adjoint(y), len(self.columns.indices)
        lenders = self.halo.borrows
        owed = np.split(to_host(sums[own:]), np.cumsum(list(lenders.values()), dtype=np.int64))
        arrived = self.swap(dict(zip(lenders, owed[:-1], strict=True)))
        result = sums[:own]
        # One sender at a time: two may name the same variable, but none names one twice.
        for part, places in self._lends.items():
            result[places] += self.context.xp.asarray(arrived[part])
        return result

    def thinned(self, mask: ElementMask) -> RowBlock:
        return RowBlock(self.block.thinned(mask), self.columns, self.halo, self.swap)


def coupling_for(context: Context, part: Part, swap: Swap) -> Operator:
    """The operator for a part's rows of the penalty's matrix."""
    if part.halo is None:
        return SparseMatrix(context, part.structure.matrix, part.rows, part.columns)
    reach = Subset(part.columns.total, np.concatenate([part.columns.indices, part.halo.ghosts]))
    block = SparseMatrix(context, part.structure.matrix, part.rows, reach)
    return RowBlock(block, part.columns, part.halo, swap)
