"""Whether a curvature pair is used, and how L-BFGS stores one."""

from __future__ import annotations

import math

import numpy as np

from fastopt_kernels.interface.two_loop import AUTOMATIC

# The values of `fastopt.UpdateStatus`.
UPDATED, NONPOSITIVE_CURVATURE, BELOW_THRESHOLD, NON_FINITE, OVERFLOW = range(5)
_THRESHOLD = 1e-4

_DROPPED_BITS = 29  # Those that a float64 has beyond a float32.
_BELOW_HALF, _KEPT = (1 << _DROPPED_BITS - 1) - 1, -1 << _DROPPED_BITS
# A narrow row loses entries below 2**-126 of its norm. Above this cosine, s·y does not miss them.
_LEAST_COSINE = 2.0**-100
_LEAST_SQUARES = 2.0**-1000


def to_float32_digits(value: float) -> float:
    """The nearest float64 that has no more digits than a float32, at any exponent."""
    bits = np.float64(value).view(np.int64)
    rounded = np.int64((bits + _BELOW_HALF + ((bits >> _DROPPED_BITS) & 1)) & _KEPT)
    return rounded.view(np.float64) if value == value else np.float64(value)


def row_factor(squares: float, scale: float, narrow: bool) -> float:
    """What a vector is stored times: its pair's scale, or what brings a narrow row's norm to 1."""
    return math.ldexp(1.0, -(math.frexp(squares)[1] // 2)) if narrow else scale


def pair_status(finite: float, sy: float, ss: float, grad_norm: float, fits: bool) -> int:
    """The first reason to skip a pair, if there is one. `fits` says that nothing overflows."""
    if not finite:
        return NON_FINITE
    if sy <= 0:
        return NONPOSITIVE_CURVATURE
    if grad_norm > 0 and sy <= _THRESHOLD * ss * grad_norm:
        return BELOW_THRESHOLD
    return UPDATED if fits else OVERFLOW


def judge_for_ring(
    sums: tuple[float, ...], gamma: float, largest: float, narrow: bool
) -> tuple[int, float, float, float, float]:
    """Decide on a pair.

    Args:
        sums: 1 if s, y and the gradient are finite; s·y, s·s, y·y; the gradient's norm; and the
            sum of the magnitudes that the pair would add to the small matrices.
        gamma: A fixed γ, or `AUTOMATIC`.
        largest: The largest number of the vectors' dtype.
        narrow: Whether the ring is.

    Returns:
        The status, the new γ, the power of two by which to scale the pair, and then s·y and y·y.
    """
    finite, sy, ss, yy, grad_norm, border_size = sums
    if gamma == AUTOMATIC:
        gamma = sy / yy if yy else math.inf
    scale = math.ldexp(1.0, -(math.frexp(sy)[1] // 2))
    fits = (
        0 < sy < math.inf
        and 0 < gamma < math.inf
        and math.isfinite(1 / sy + 4 * border_size * scale + yy * scale * scale)
        and math.sqrt(max(ss, yy)) * scale <= largest
    )
    if narrow and fits:
        fits = min(ss, yy) > _LEAST_SQUARES and sy > _LEAST_COSINE * math.sqrt(ss) * math.sqrt(yy)
    status = pair_status(finite, sy, ss, grad_norm, fits)
    return status, gamma, scale, sy * scale * scale, yy * scale * scale
