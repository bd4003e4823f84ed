"""The power sums of a column, and the tiles into which the fused back ends cut the columns."""

import functools
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.moments import COLUMN_SUMS, ROW_SUMS


def power_sums(a: float, b: float, c: float, d: float) -> tuple[float, float, float, float]:
    """The sums of the first to the fourth powers of four numbers."""
    aa, bb, cc, dd = a * a, b * b, c * c, d * d
    return (
        (a + b) + (c + d),
        (aa + bb) + (cc + dd),
        (aa * a + bb * b) + (cc * c + dd * d),
        (aa * aa + bb * bb) + (cc * cc + dd * dd),
    )


class Tiles(NamedTuple):
    """Runs of columns, none of which crosses from one leaf to the next.

    Attributes:
        edges: Where each tile begins, and then the number of columns.
        leaf_starts: Each leaf's first tile. An empty leaf has one empty tile.
    """

    edges: Array
    leaf_starts: Array

    def partials_shape(self, k: int) -> tuple[int, int]:
        return len(self.edges) - 1, COLUMN_SUMS + ROW_SUMS * k

    def by_leaf(self, partials: Array) -> Array:
        """Add up the tiles' rows of sums, which are on the host, in a fixed order."""
        if len(partials) == len(self.leaf_starts):
            return partials
        with np.errstate(all="ignore"):
            return np.add.reduceat(partials, self.leaf_starts)


@functools.lru_cache(maxsize=16)
def tiles_of(leaf_edges: tuple[int, ...], width: int) -> Tiles:
    starts = [np.arange(start, max(end, start + 1), width) for start, end in pairwise(leaf_edges)]
    leaf_starts = np.cumsum([0, *map(len, starts[:-1])])
    return Tiles(np.concatenate([*starts, leaf_edges[-1:]]), leaf_starts)
