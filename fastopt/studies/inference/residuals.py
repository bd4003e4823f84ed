"""What the bias test needs to know of estimator − reference."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.studies.inference.moments import Moments
from fastopt_kernels.arrays import Array


class Residuals:
    """Running sums over one estimator's differences from the reference.

    Attributes:
        moments: Those of the differences.
        groups: If rows come in groups of k that may be dependent, those of each one's sum over √k.
            For independent rows, these have the same variance as a row.
        reference_size: Each component of the reference, in magnitude, summed over the samples.
        changes: For each component, in how many samples the estimator moved.
        reference_changes: The same for the reference, or infinity if that is a function of x.
        in_float32: Whether the estimator or the reference seems to work in float32.
    """

    def __init__(self, size: int) -> None:
        self.moments = Moments.empty(size)
        self.groups: Moments | None = None
        self.reference_size = np.zeros(size)
        self.changes = np.zeros(size)
        self.reference_changes = np.zeros(size)
        self.in_float32 = True

    @property
    def reference_is_exact(self) -> bool:
        """An estimator that never varies counts as exact too, unless it drew nothing but zeros."""
        most = self.reference_changes.max()
        return bool(most == np.inf or (most == 0 and self.reference_size.any()))

    def add(self, rows: Array, reference: Array, grouping: tuple[int, int] | None) -> None:
        """Take in samples at one point.

        Args:
            reference: The exact gradient, or a row for each sample.
            grouping: How many whole groups the rows start with, and the rows in each.
        """
        differences = rows - reference
        self.moments.add(differences)
        if grouping is not None:
            count, k = grouping
            self.groups = self.groups or Moments.empty(rows.shape[1])
            if count:
                grouped = differences[: count * k].reshape(count, k, -1)
                self.groups.add(np.einsum("gij->gj", grouped) / k**0.5)
        self.changes += _changes(rows)
        if reference.ndim == 1:
            self.reference_size += np.abs(reference) * len(rows)
            self.reference_changes[:] = np.inf
        else:
            self.reference_size += np.abs(reference).sum(axis=0)
            self.reference_changes += _changes(reference)
        if self.in_float32:
            self.in_float32 = _fits_float32(rows) or (reference.any() and _fits_float32(reference))

    def merge(self, other: Residuals) -> None:
        self.moments.merge(other.moments)
        if self.groups and other.groups:
            self.groups.merge(other.groups)
        self.reference_size += other.reference_size
        self.changes += other.changes
        self.reference_changes += other.reference_changes
        self.in_float32 &= other.in_float32

    def state_dict(self) -> dict[str, Any]:
        return {
            "residual_table": self.moments.table(),
            "group_table": self.groups and self.groups.table(),
            "reference_size": self.reference_size.copy(),
            "changes": self.changes.copy(),
            "reference_changes": self.reference_changes.copy(),
            "in_float32": bool(self.in_float32),
        }

    def load(self, saved: SavedFields) -> None:
        shape = self.reference_size.shape
        self.moments = Moments.from_table(saved.array("residual_table", shape=(6, *shape)))
        self.reference_size[:] = saved.array("reference_size", shape=shape)
        if saved["group_table"] is not None:
            self.groups = Moments.from_table(saved.array("group_table", shape=(6, *shape)))
        self.in_float32 = bool(saved["in_float32"])
        if saved["changes"] is None:
            # Nothing was counted, so a difference that ever varied is taken to have always done so.
            self.changes[self.moments.variance > 0] = self.moments.count
            self.reference_changes[:] = np.inf
        else:
            self.changes[:] = saved.array("changes", shape=shape)
            self.reference_changes[:] = saved.array("reference_changes", shape=shape)


def _changes(rows: Array) -> Array:
    """Count the rows that differ from the one before. A lone row can only differ from zero."""
    if len(rows) == 1:
        return rows[0] != 0
    return np.einsum("ij->j", rows[1:] != rows[:-1], dtype=np.int32)


def _fits_float32(array: Array) -> bool:
    return bool((array.astype(np.float32) == array).all())
