"""What the bias test needs to know of estimator − reference."""

from __future__ import annotations

from typing import NamedTuple

from fastopt.studies.inference.moments import Moments
from fastopt_kernels.arrays import Array


class Residuals(NamedTuple):
    """One estimator's differences from the reference, by component and on the host.

    Attributes:
        moments: Those of the differences, or of anything that is a constant away from them.
        mean: The differences' mean.
        variance: That of `moments`.
        groups: If rows come in groups that may be dependent, moments whose variance, times
            `group_rows`, would be that of a row were they independent.
        reference: The reference's components, or their typical magnitudes.
        changes: In how many samples the estimator moved.
        reference_changes: The same for the reference, or None if that is a function of x.
        in_float32: Whether the estimator or the reference seems to work in float32.
    """

    moments: Moments
    mean: Array
    variance: Array
    groups: Moments | None
    group_rows: int
    reference: Array
    changes: Array
    reference_changes: Array | None
    in_float32: bool

    @property
    def reference_is_exact(self) -> bool:
        """An estimator that never varies counts as exact too, unless it drew nothing but zeros."""
        changes = self.reference_changes
        return changes is None or bool(self.reference.any() and not changes.any())

    def columns(self, which: Array | slice) -> Residuals:
        changes = self.reference_changes
        return self._replace(
            moments=self.moments.columns(which),
            mean=self.mean[which],
            variance=self.variance[which],
            groups=self.groups and self.groups.columns(which),
            reference=self.reference[which],
            changes=self.changes[which],
            reference_changes=None if changes is None else changes[which],
        )
