"""Dampings, which mend a noisy curvature pair so that an update with it stays well behaved."""

from typing import Any, NamedTuple

import numpy as np

from fastopt import _checks
from fastopt._backend import backend_for
from fastopt._intake import FLOATS, Call, is_plain
from fastopt.quasi_newton.dense import by_rows
from fastopt.quasi_newton.operator import InverseHessian
from fastopt_kernels.arrays import Array, namespace
from fastopt_kernels.interface.bfgs import DENSE
from fastopt_kernels.interface.damping import DAMPING, Damping


class DampedPair(NamedTuple):
    """A pair after damping. A pair that is not finite stays so, for the update to refuse.

    Attributes:
        s: The step, as a new array.
        y: The change in the gradient, as a new array.
        theta_s: The weight that the old s has in the new one, so 1 means untouched. It is a float
            on the host and a 0-d array on a device, where reading it would wait for the result.
        theta_y: The same for y.
    """

    s: Any
    y: Any
    theta_s: Any
    theta_y: Any


def powell_damping(s: Any, y: Any, H: Any, *, mu: float = 0.2) -> DampedPair:
    """Move s towards u = H y until s·y ≥ μ y·u, which limits how far an update can shrink H.

    If s·y < μ y·u and y·u > 0::

        θ = (1 - μ) y·u / (y·u - s·y)
        s ← θ s + (1 - θ) u

    This is Powell's damping (1978) as Goldfarb, Ren and Bahamou (2020) apply it to the inverse.

    Args:
        s: The step, of shape (n,). The result has its dtype.
        y: The change in the gradient over that step.
        H: The approximate inverse Hessian: a symmetric (n, n) matrix, a `BFGS` or an `LBFGS`.
        mu: Between 0 and 1, exclusive.

    Example:
        >>> import fastopt, numpy as np
        >>> fastopt.powell_damping([-1.0, 2.0], [1.0, 0.0], np.eye(2), mu=0.5)
        DampedPair(s=array([0.5, 0.5]), y=array([1., 0.]), theta_s=0.25, theta_y=1.0)
    """
    mu = _checks.number("mu", mu, above=0, below=1)
    return _damped(s, y, H, mu, None)


def modified_damping(s: Any, y: Any, *, mu: float) -> DampedPair:
    """Move y towards s until s·y ≥ μ s·s, which limits how far an update can enlarge H.

    If s·y < μ s·s::

        θ = (1 - μ) s·s / (s·s - s·y)
        y ← θ y + (1 - θ) s

    The effect is like that of adding μI to the Hessian, as Levenberg and Marquardt do.

    Args:
        s: The step, of shape (n,). The result has its dtype.
        y: The change in the gradient over that step.
        mu: Above 0 and at most 1.

    Example:
        >>> import fastopt
        >>> fastopt.modified_damping([1.0, 0.0], [-1.0, 2.0], mu=0.5)
        DampedPair(s=array([1., 0.]), y=array([0.5, 0.5]), theta_s=1.0, theta_y=0.25)
    """
    mu = _checks.number("mu", mu, above=0, at_most=1)
    return _damped(s, y, None, None, mu)


def double_damping(s: Any, y: Any, H: Any, *, mu1: float = 0.2, mu2: float) -> DampedPair:
    """Apply `powell_damping`, and then `modified_damping` to its result.

    The pair that comes back has s·y ≥ μ₂ s·s. Powell's bound need not still hold, since the second
    stage changes y. See Goldfarb, Ren and Bahamou (2020).

    Args:
        s: The step, of shape (n,). The result has its dtype.
        y: The change in the gradient over that step.
        H: The approximate inverse Hessian: a symmetric (n, n) matrix, a `BFGS` or an `LBFGS`.
        mu1: Powell's μ, between 0 and 1, exclusive.
        mu2: Modified damping's μ, above 0 and at most 1.

    Example:
        >>> import fastopt, numpy as np
        >>> H = np.eye(2)
        >>> pair = fastopt.double_damping([-1.0, 2.0], [1.0, 0.0], H, mu2=0.5)
        >>> fastopt.bfgs_update(H, pair.s, pair.y)
        <UpdateStatus.UPDATED: 0>
    """
    mu1 = _checks.number("mu1", mu1, above=0, below=1)
    mu2 = _checks.number("mu2", mu2, above=0, at_most=1)
    return _damped(s, y, H, mu1, mu2)


def damp_pair(
    kernels: Damping, s: Array, y: Array, Hy: Array, mu1: float | None, mu2: float | None
) -> DampedPair:
    """Run each stage that has a μ, on arrays that are already checked."""
    # A stage writes one vector. If it is the only stage, the same pass copies the other.
    copy = namespace(s).empty(s.size if mu1 is None or mu2 is None else 0, s.dtype)
    new_s = new_y = copy
    theta_s = theta_y = 1.0
    if mu1 is not None:
        new_s, theta_s = kernels.damp(s, Hy, y, mu1, copy)
        s = new_s
    if mu2 is not None:
        new_y, theta_y = kernels.damp(y, s, s, mu2, copy)
    return DampedPair(new_s, new_y, theta_s, theta_y)


def _damped(s: Any, y: Any, H: Any, mu1: float | None, mu2: float | None) -> DampedPair:
    if _need_no_intake(s, y, H, mu1):
        backend, Hy = backend_for(on_device=False), None
        if mu1 is not None:
            Hy = (
                H.matvec(y)
                if isinstance(H, InverseHessian)
                else DENSE.on(backend).dense_product(H, y)
            )
        return damp_pair(DAMPING.on(backend), s, y, Hy, mu1, mu2)
    with Call(s=s, y=y, H=H._like if isinstance(H, InverseHessian) else H) as call:
        s = call.read("s", s)
        if s.ndim != 1:
            raise ValueError(f"s has shape {s.shape}; it must be a vector")
        y = call.read("y", y, like=s)
        Hy = None if mu1 is None else _product(call, H, y)
        s, y, *thetas = damp_pair(call.kernels(DAMPING), s, y, Hy, mu1, mu2)
        if call.device is not None:
            thetas = [call.result(call.xp.ones(()) if type(t) is float else t) for t in thetas]
        return DampedPair(call.result(s), call.result(y), *thetas)


def _need_no_intake(s: Any, y: Any, H: Any, mu1: float | None) -> bool:
    """Whether a `Call` would pass all as they are. On short vectors it outlasts the arithmetic."""
    if type(s) is not np.ndarray or s.ndim != 1 or (dtype := s.dtype) not in FLOATS:
        return False
    if not (s.flags.c_contiguous and is_plain(y, shape := s.shape, dtype)):
        return False
    if mu1 is None:
        return True
    return H._needs_no_intake(y) if isinstance(H, InverseHessian) else is_plain(H, shape * 2, dtype)


def _product(call: Call, H: Any, y: Array) -> Array:
    """H y in y's dtype. It is worked out in H's, since H is by far the larger."""
    if not isinstance(H, InverseHessian):
        H = call.read("H", H, any_layout=True)
    if H.shape != (y.size, y.size):
        raise ValueError(
            f"H has shape {H.shape}; it must have shape {(y.size, y.size)}, to match s"
        )
    if H.dtype is not None and H.dtype != y.dtype:
        with np.errstate(all="ignore"):
            return _product(call, H, y.astype(H.dtype)).astype(y.dtype)
    if isinstance(H, InverseHessian):
        with H._lock:
            return H._multiply(call, "the pair", y)
    H = by_rows(H)
    return call.kernels(DENSE, H).dense_product(H, y)
