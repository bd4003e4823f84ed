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
        reference_size: Each component of the reference, in magnitude, summed over the samples.
    """

    def __init__(self, size: int) -> None:
        self.moments = Moments.empty(size)
        self.reference_size = np.zeros(size)

    def add(self, rows: Array, reference: Array) -> None:
        """Take in samples. The reference is one exact gradient, or has a row for each."""
        self.moments.add(rows - reference)
        sizes = np.abs(reference)
        self.reference_size += sizes * len(rows) if sizes.ndim == 1 else sizes.sum(axis=0)

    def merge(self, other: Residuals) -> None:
        self.moments.merge(other.moments)
        self.reference_size += other.reference_size

    def state_dict(self) -> dict[str, Any]:
        return {
            "residual_table": self.moments.table(),
            "reference_size": self.reference_size.copy(),
        }

    def load(self, saved: SavedFields) -> None:
        shape = self.reference_size.shape
        self.moments = Moments.from_table(saved_floats(saved, "residual_table", (6, *shape)))
        self.reference_size = saved_floats(saved, "reference_size", shape)


def saved_floats(saved: SavedFields, key: str, shape: tuple[int, ...]) -> Array:
    return saved.array(key, shape=shape, dtype=np.float64)
