"""Whether a curvature pair is used, and how L-BFGS stores one."""

from __future__ import annotations

import math

from fastopt_kernels.interface.two_loop import AUTOMATIC

# The values of `fastopt.UpdateStatus`.
UPDATED, NONPOSITIVE_CURVATURE, BELOW_THRESHOLD, NON_FINITE, OVERFLOW = range(5)
_THRESHOLD = 1e-4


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
    sums: tuple[float, ...], gamma: float, largest: float
) -> tuple[int, float, float, float, float]:
    """Decide on a pair.

    Args:
        sums: 1 if s, y and the gradient are finite; s·y, s·s, y·y; the gradient's norm; and the
            sum of the magnitudes that the pair would add to the small matrices.
        gamma: A fixed γ, or `AUTOMATIC`.
        largest: The largest number that the ring can hold.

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
    status = pair_status(finite, sy, ss, grad_norm, fits)
    return status, gamma, scale, sy * scale * scale, yy * scale * scale
