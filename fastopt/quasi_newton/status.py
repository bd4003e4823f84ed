"""What can become of a curvature pair."""

import enum


class UpdateStatus(enum.Enum):
    """What became of a curvature pair. Only `UPDATED` is true, and only then did H change.

    Attributes:
        UPDATED: The pair was used.
        NONPOSITIVE_CURVATURE: s·y ≤ 0, so H would not have stayed positive definite.
        BELOW_THRESHOLD: s·y ≤ 1e-4 (s·s) ‖grad‖, too little curvature to trust.
        NON_FINITE: s, y or the gradient has a NaN or an infinite entry.
        OVERFLOW: The inputs are finite, but the new H might not be.
        ILL_CONDITIONED: In H's dtype, rounding might have left the new H singular or indefinite.
        INVALID_MATRIX: The H that was passed is not symmetric, or not positive definite.
    """

    UPDATED = 0
    NONPOSITIVE_CURVATURE = 1
    BELOW_THRESHOLD = 2
    NON_FINITE = 3
    OVERFLOW = 4
    ILL_CONDITIONED = 5
    INVALID_MATRIX = 6

    def __bool__(self) -> bool:
        return self is UpdateStatus.UPDATED


STATUSES = tuple(UpdateStatus)
"""By value, which is how kernels give one. Calling the class is many times slower."""
