"""The blocks that are allowed to be non-zero, and the smaller problem that they leave."""

from __future__ import annotations

import functools
import math

import numpy as np

from fastopt.primal_dual.newton.regression import Regression
from fastopt.primal_dual.newton.systems import Systems
from fastopt_kernels.arrays import Array

_LEAST_LOAD = 0.5  # A block with less is not released, even if there is room.
_FEWEST_ROWS, _FEWEST_BLOCKS = 64, 16  # That are released at a time.
_LARGEST_SHARE = 0.5  # Of the unknowns. Beyond it, taking all spares the rounds that remain.


class WorkingSet:
    """A problem with some blocks of anchors held at zero, and so every unknown in them.

    Attributes:
        fun: The objective at the point for which it was chosen.
        held: A flag for each block.
        part: The problem that remains.
        unknowns, rows: The indices that it has in the whole.
    """

    def __init__(self, whole: Regression, held: Array, fun: float = math.inf) -> None:
        D = whole.D
        is_free = np.ones(D.size, bool)
        is_free[D.first[D.on_rows(held)]] = False
        is_small = D.size <= 2 * _FEWEST_ROWS or D.count <= 2 * _FEWEST_BLOCKS
        if is_small or np.count_nonzero(is_free) > _LARGEST_SHARE * D.size:
            held, is_free[:] = np.zeros_like(held), True
        self.whole, self.held, self.unknowns = whole, held, np.flatnonzero(is_free)
        self.is_whole = not held.any()
        self._is_free, self.fun = is_free, fun
        if self.is_whole:
            rest, self.rows, blocks = D, np.arange(D.rows), np.arange(D.count)
        else:
            rest, self.rows, blocks = D.restricted(self.unknowns)
        A = whole.A.subset(self.unknowns)
        self.part = Regression(A, whole.loss, rest, whole.weights[blocks])
        self.systems = Systems(A, rest)

    @classmethod
    def around(cls, whole: Regression, x: Array) -> WorkingSet:
        """The least one that contains x."""
        D = whole.D
        return cls(whole, D.is_anchor[D.starts] & (D.norms(D.apply(x)) == 0))

    @classmethod
    def everything(cls, whole: Regression) -> WorkingSet:
        return cls(whole, np.zeros(whole.D.count, bool))

    def grown(self, x: Array, loads: Array, fun: float) -> WorkingSet | None:
        """The next one, if a held block's multiplier is outside its ball, as `loads` says.

        It releases the most heavily loaded. While the objective falls, which rules out a cycle,
        zero blocks that share no unknown compete for their places again.
        """
        if self.is_whole or not (loads[self.held] > 1).any():
            return None
        D, held = self.whole.D, self.held.copy()
        wanted = max(_FEWEST_ROWS, int(np.count_nonzero(x)) // 2)
        if D.is_disjoint and fun < self.fun:
            held = D.norms(D.apply(x)) == 0
        else:
            wanted = max(wanted, self.unknowns.size // 2)
        ranked = np.flatnonzero(held & (loads > _LEAST_LOAD))
        ranked = ranked[np.argsort(-loads[ranked], kind="stable")]
        count = 1 + int(np.searchsorted(np.cumsum(D.sizes[ranked]), wanted))
        held[ranked[: max(count, _FEWEST_BLOCKS)]] = False
        return WorkingSet(self.whole, held, min(fun, self.fun))

    def in_whole(self, x: Array, y: Array) -> tuple[Array, Array]:
        """A point of the part as one of the whole problem."""
        if self.is_whole:
            return x, y
        whole_x, whole_y = np.zeros(self.whole.D.size), np.zeros(self.whole.D.rows)
        whole_x[self.unknowns], whole_y[self.rows] = x, y
        return whole_x, whole_y

    @functools.cached_property
    def shares(self) -> Array:
        """The part of its unknown's imbalance that each row's multiplier takes up.

        Anchors share it by weight. If the unknown is held at zero, only the held ones do.
        """
        D = self.whole.D
        takes = D.is_anchor & (D.on_rows(self.held) | self._is_free[D.first])
        weights = D.on_rows(self.whole.weights) * takes
        return weights / np.where(takes, D.sum_by_unknown(weights)[D.first], 1.0)
