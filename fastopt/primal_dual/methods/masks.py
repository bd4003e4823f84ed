"""Random, unbiased estimates of an operator's products."""

import numpy as np

from fastopt.primal_dual.context import Subset
from fastopt.primal_dual.operators import Operator
from fastopt_kernels.arrays import Array


class Masks:
    """Draws factors that are 1/keep with probability `keep`, and otherwise 0.

    A factor depends only on the seed, the number of earlier draws and the element's index in the
    whole problem. Each part of a partition thus draws only its own, as one process would have.
    """

    def __init__(self, keep: float, seed: np.random.SeedSequence) -> None:
        self.keep = keep
        self._keys = np.random.PCG64(seed)

    def __call__(self, indices: Array) -> Array:
        # SplitMix64 (Steele, Lea and Flood), whose outputs can be read at any positions.
        bits = indices.astype(np.uint64) * 0x9E3779B97F4A7C15 + np.uint64(self._keys.random_raw())
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        return ((bits ^ (bits >> 31)) >> 11 < self.keep * 2.0**53) / self.keep


class Masked:
    """The products of M̃ and M̃ᵀ, each with a fresh mask on M's rows, columns or elements."""

    def __init__(self, operator: Operator, by: str, masks: Masks) -> None:
        self.operator, self.by, self.masks = operator, by, masks

    def apply(self, x: Array) -> Array:
        M = self.operator
        if self.by == "rows":
            return self._draw(M.rows) * M.apply(x)
        if self.by == "columns":
            return M.apply(self._draw(M.columns) * x)
        return M.thinned(self.masks).apply(x)

    def adjoint(self, y: Array) -> Array:
        M = self.operator
        if self.by == "rows":
            return M.adjoint(self._draw(M.rows) * y)
        if self.by == "columns":
            return self._draw(M.columns) * M.adjoint(y)
        return M.thinned(self.masks).adjoint(y)

    def _draw(self, subset: Subset) -> Array:
        return self.operator.context.xp.asarray(self.masks(subset.indices))
