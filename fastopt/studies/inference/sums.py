"""Running sums over one estimator's samples. Their size does not depend on the number of those."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.stochastic.drawing import Cost
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.samples import require_same_parts
from fastopt.studies.batch import Batch
from fastopt.studies.inference.bins import Bins
from fastopt.studies.inference.moments import Moments
from fastopt_kernels.arrays import Array, namespace


class RunningSums:
    """What the sums at a point and along a path share.

    Attributes:
        bins: Of `mean_variance` then `norm_variance`, first for the whole and then for each part.
        leaf_bins: For a tree, of each leaf's variance, summed over its components.
        step_bins: Of `step_variance`, if it has been measured from the first sample on.
        changes: For each component, in how many samples the estimator moved.
        in_float32: Whether the estimator or the reference seems to work in float32.
    """

    def __init__(self, layout: Layout, parts: Sequence[str]) -> None:
        self.size, self.edges = layout.size, layout.edges
        self.parts = sorted(parts)  # The same order in every replicate, however each lists them.
        self.bins = Bins(2 * (1 + len(parts)))
        self.leaf_bins = Bins(len(layout.leaves)) if layout.is_tree else None
        self.step_bins: Bins | None = None
        self.changes = layout.xp.zeros(layout.size, np.float32)
        self.cost = Cost()
        self.in_float32 = True

    @property
    def count(self) -> int:
        return self.bins.count

    def state_dict(self) -> dict[str, Any]:
        cost = self.cost
        costs = [[cost.seconds, cost.samples], [cost.warm_seconds, cost.warm_samples]]
        return {
            "parts": list(self.parts),
            "cost": np.array(costs),
            "leaf_bins": self.leaf_bins and self.leaf_bins.state_dict(),
            "step_bins": self.step_bins and self.step_bins.state_dict(),
            "changes": self.changes,
            "in_float32": self.in_float32,
            **self.bins.state_dict(),
        }

    @classmethod
    def from_state(cls, saved: SavedFields, layout: Layout) -> Self:
        sums = cls(layout, saved["parts"])
        sums._load(saved.completed("studies.sums"), layout)
        return sums

    def _load(self, saved: SavedFields, layout: Layout) -> None:
        self.bins = Bins.from_state(saved, len(self.bins.squares))
        if layout.is_tree:
            self.leaf_bins = Bins.from_state(saved.section("leaf_bins"), len(layout.leaves))
        if saved["step_bins"] is not None:
            self.step_bins = Bins.from_state(saved.section("step_bins"), 1)
        self.cost = Cost(*saved.array("cost", shape=(2, 2)).ravel().tolist())
        self.in_float32 = bool(saved["in_float32"])

    def _load_changes(self, saved: SavedFields, moments: Moments | None) -> None:
        """Where a file lacks them, a component that ever varied is taken to have always done so."""
        if saved["changes"] is not None:
            changes = saved.array("changes", shape=(self.size,))
            self.changes[...] = namespace(self.changes).asarray(changes)
        elif moments is not None:
            self.changes[...] = (moments.table[2] > 0) * moments.count

    def _begin(self, batch: Batch, reference: Array | None) -> list[Array]:
        """Take in a batch's cost and precision, and return its rows: the whole, then each part."""
        total, parts = batch.samples
        if parts or self.parts:
            require_same_parts(self.parts, parts)
        self.cost += batch.cost
        if batch.step_rows and self.step_bins is None and not self.count:
            self.step_bins = Bins(1)
        if self.in_float32 and reference is not None:
            self.in_float32 = _fits_float32(total) or (
                bool(reference.any()) and _fits_float32(reference)
            )
        return [total, *(parts[name] for name in self.parts)]


def _fits_float32(array: Array) -> bool:
    return array.dtype == np.float32 or bool((array.astype(np.float32) == array).all())
