"""What the bias test needs to know of estimator − reference."""

from collections.abc import Callable
from typing import NamedTuple

from fastopt.studies.inference.moments import Moments
from fastopt_kernels.arrays import Array


class Residuals(NamedTuple):
    """One estimator's differences from the reference, by component and on the host.

    Attributes:
        moments: Those of the differences, or of anything that is a constant away from them.
        mean: The differences' mean.
        groups: If rows come in groups that may be dependent, moments whose variance, times
            `group_rows`, would be that of a row were they independent.
        reference_size: Gives the typical magnitudes of some of the reference's components.
        changes: In how many samples the estimator moved.
        reference_changes: The same for the reference, or None if that is a function of x.
        in_float32: Whether the estimator or the reference seems to work in float32.
    """

    moments: Moments
    mean: Array
    groups: Moments | None
    group_rows: int
    reference_size: Callable[[Array | slice], Array]
    changes: Array
    reference_changes: Array | None
    in_float32: bool
