"""What the two-loop recursion asks of a pair."""

from __future__ import annotations

import math


def is_usable(sy: float, ss: float, yy: float) -> bool:
    return sy > 0 and math.isfinite(ss) and math.isfinite(yy) and math.isfinite(1 / sy)


def automatic_gamma(sy: float, yy: float) -> float:
    """s·y / y·y, or NaN unless that is positive and finite."""
    ratio = sy / yy if yy > 0 else math.inf
    return ratio if 0 < ratio < math.inf else math.nan
