"""The weight of a damping, from its two dot products."""

from __future__ import annotations

import math

RESCALE = 2.0**1000
_SMALLEST_SAFE_SUM = 2.0**-960


def probe_scale(has: float, full: float) -> float:
    """A factor for the probe that brings these sums into range. It does not affect θ."""
    size = abs(has) + abs(full)
    if size < _SMALLEST_SAFE_SUM:
        return RESCALE
    return 1.0 if size < math.inf else 1 / RESCALE


def blend_weight(has: float, full: float, mu: float) -> float:
    """θ. Products are compared, not ratios, so that a zero vector is simply left alone."""
    if full > 0 and has < mu * full:
        theta = (1 - mu) * full / (full - has)
        if theta < 1:
            return theta
    return 1.0
