"""The losses of a linear model."""

import math


def slope(z: float, b: float, logistic: bool) -> float:
    """The loss's derivative for one sample. The exponential cannot overflow."""
    if not logistic:
        return z - b
    margin = b * z
    decay = math.exp(-abs(margin))
    return -b * (decay if margin > 0 else 1.0) / (1.0 + decay)
