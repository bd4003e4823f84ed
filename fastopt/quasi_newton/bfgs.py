"""The dense inverse BFGS update, and the rules by which any curvature update is skipped."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fastopt._intake import FLOATS, Call
from fastopt_kernels.arrays import Array, to_host
from fastopt_kernels.interface.bfgs import BFGS, Bfgs, Summary

LARGEST: dict[np.dtype[Any], float] = {dtype: float(np.finfo(dtype).max) for dtype in FLOATS}
_THRESHOLD = 1e-4


class UpdateStatus(enum.Enum):
    """What became of a curvature pair. Only `UPDATED` is true, and only then did H change.

    Attributes:
        UPDATED: The pair was used.
        NONPOSITIVE_CURVATURE: s·y ≤ 0, so H would not have stayed positive definite.
        BELOW_THRESHOLD: s·y ≤ 1e-4 (s·s) ‖grad‖, too little curvature to trust.
        NON_FINITE: s, y or the gradient has a NaN or an infinite entry.
        OVERFLOW: The inputs are finite, but the new H might not be.
    """

    UPDATED = 0
    NONPOSITIVE_CURVATURE = 1
    BELOW_THRESHOLD = 2
    NON_FINITE = 3
    OVERFLOW = 4

    def __bool__(self) -> bool:
        return self is UpdateStatus.UPDATED


class Proposal(NamedTuple):
    """An update that has been judged but not made, so that several can stand or fall together.

    Attributes:
        status: What the update will return.
        commit: Makes the update, if the status allows one. It cannot fail. Neither the
            approximation nor the pair may change before it is called.
    """

    status: UpdateStatus
    commit: Callable[[], None] = lambda: None


def bfgs_update(H: Any, s: Any, y: Any, *, grad: Any = None) -> UpdateStatus:
    """Update an approximate inverse Hessian in place, so that afterwards H y = s.

    With ρ = 1 / s·y, u = H y and w = ρ (½ (1 + ρ y·u) s - u)::

        H ← H + (s wᵀ + w sᵀ)

    This equals (I - ρ s yᵀ) H (I - ρ y sᵀ) + ρ s sᵀ, but takes two passes over H and no second
    matrix. A symmetric H stays symmetric to the last bit. Unlike SciPy's `BFGS` class, it never
    rescales H and never damps the pair: see `double_damping`.

    Args:
        H: A symmetric positive definite (n, n) matrix. Neither property is checked.
        s: The step, of shape (n,).
        y: The change in the gradient over that step.
        grad: If given, the pair is skipped unless s·y > 1e-4 (s·s) ‖grad‖.

    Returns:
        A status that is true if H was updated. Otherwise H is untouched.

    Example:
        >>> import fastopt, numpy as np
        >>> H = np.eye(2)
        >>> fastopt.bfgs_update(H, [1.0, 0.0], [2.0, 1.0])
        <UpdateStatus.UPDATED: 0>
        >>> H @ [2.0, 1.0]
        array([1., 0.])
        >>> bool(fastopt.bfgs_update(H, [1.0, 0.0], [-2.0, 1.0]))
        False
    """
    with Call(H=H) as call:
        H = call.written("H", H)
        if H.ndim != 2 or H.shape[0] != H.shape[1]:
            raise ValueError(f"H has shape {H.shape}; it must be a square matrix")
        s = call.read("s", s, dtype=H.dtype, shape=H.shape[:1])
        y = call.read("y", y, dtype=H.dtype, shape=H.shape[:1])
        if grad is not None:
            grad = call.read("grad", grad, dtype=H.dtype, shape=H.shape[:1])
        H = by_rows(H)
        status, commit = propose_bfgs(call.kernels(BFGS, H), H, s, y, grad)
        commit()
        if not status:
            call.nothing_written()
        return status


def propose_bfgs(kernels: Bfgs, H: Array, s: Array, y: Array, grad: Array | None) -> Proposal:
    """Judge a dense update of arrays that are already checked. It waits for a device once."""
    if not len(H):
        return Proposal(UpdateStatus.NONPOSITIVE_CURVATURE)
    numbers, factors = kernels.bfgs_factors(H, s, y, s[:0] if grad is None else grad)
    finite, sy, ss, grad_norm, bound = Summary(*to_host(numbers).tolist())
    status = judge_pair(finite, sy, ss, grad_norm, fits=bound <= LARGEST[H.dtype])
    if not status:
        return Proposal(status)
    return Proposal(status, functools.partial(kernels.bfgs_update, H, factors))


def judge_pair(finite: float, sy: float, ss: float, grad_norm: float, fits: bool) -> UpdateStatus:
    """The first reason to skip a pair, if there is one. `fits` says that nothing overflows."""
    if not finite:
        return UpdateStatus.NON_FINITE
    if sy <= 0:
        return UpdateStatus.NONPOSITIVE_CURVATURE
    if grad_norm > 0 and sy <= _THRESHOLD * ss * grad_norm:
        return UpdateStatus.BELOW_THRESHOLD
    return UpdateStatus.UPDATED if fits else UpdateStatus.OVERFLOW


def by_rows(symmetric: Array) -> Array:
    """A symmetric matrix in Fortran order is its own transpose, which the fused kernels take."""
    flags = symmetric.flags
    return symmetric.T if flags.f_contiguous and not flags.c_contiguous else symmetric
