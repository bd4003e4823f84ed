"""The dense BFGS approximation of an inverse Hessian, as an operator and as a function."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from fastopt._atomic import uninterrupted
from fastopt._backend import backend_for
from fastopt._intake import FLOATS, Call, is_plain
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.dense import by_rows, update_matrix
from fastopt.quasi_newton.operator import InverseHessian
from fastopt.quasi_newton.packed import PackedInverse
from fastopt.quasi_newton.status import UpdateStatus
from fastopt_kernels.interface.bfgs import DENSE


class BFGS(InverseHessian[PackedInverse]):
    """An approximate inverse Hessian H, built by BFGS from γI and every pair that it accepts.

    It has the members of `LBFGS`, and makes the update of `bfgs_update`, with the same guards. It
    stores one triangle of H, and adds each update during its next pass over that triangle. So an
    update and a product take one pass each, over n² / 2 numbers.

    Args:
        n: The dimension.
        gamma: A fixed γ, or "auto" for s·y / y·y of the first pair, and 1 until there is one.
        dtype: That of H and of products. By default it comes from the first pair that is
            accepted, as the device always does.

    Example:
        >>> import fastopt
        >>> H = fastopt.BFGS(2)
        >>> H.update([1.0, 0.0], [2.0, 0.0])
        <UpdateStatus.UPDATED: 0>
        >>> H @ [2.0, 4.0]
        array([1., 2.])
    """

    _KIND = "BFGS"

    def __init__(
        self, n: int, *, gamma: float | Literal["auto"] = "auto", dtype: DTypeLike | None = None
    ) -> None:
        super().__init__(n, gamma, dtype)

    def __repr__(self) -> str:
        return f"<BFGS n={self._n}, {self.n_pairs} pairs, dtype={self._dtype}>"

    def _new_inverse(self, xp: Any, dtype: DTypeLike, fixed_gamma: float | None) -> PackedInverse:
        return PackedInverse(xp, self._n, dtype, fixed_gamma)

    def _settings(self) -> dict[str, Any]:
        return {"n": self._n}

    def _history(self, inverse: PackedInverse) -> dict[str, Any] | None:
        if inverse.is_empty:
            return None
        return {"n_pairs": inverse.count, "first_gamma": inverse.gamma, "matrix": inverse.state()}

    def _load_history(self, inverse: PackedInverse, saved: SavedFields) -> None:
        history = saved.section("history")
        inverse.load(history, "matrix")
        inverse.count = history.count("n_pairs")
        inverse.gamma = history.number("first_gamma", above=0)


def bfgs_update(H: Any, s: Any, y: Any, *, grad: Any = None) -> UpdateStatus:
    """Update an approximate inverse Hessian in place, so that afterwards H y = s.

    With ρ = 1 / s·y, u = H y and w = ρ (½ (1 + ρ y·u) s - u)::

        H ← H + (s wᵀ + w sᵀ)

    This equals (I - ρ s yᵀ) H (I - ρ y sᵀ) + ρ s sᵀ, but takes two passes over H and no second
    matrix. A symmetric H stays symmetric to the last bit, and a pair is declined if rounding might
    cost H its definiteness. Unlike SciPy's `BFGS` class, it never rescales H and never damps the
    pair: see `double_damping`.

    Args:
        H: A symmetric positive definite (n, n) matrix. O(n) of its entries are checked for that.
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
    if _need_no_intake(H, s, y, grad) and backend_for(on_device=False) == "cpu":
        # One compiled call does all the writing, so Ctrl-C cannot split it.
        return update_matrix(DENSE.on("cpu"), H, s, y, grad)
    with Call(H=H) as call:
        H = call.written("H", H)
        if H.ndim != 2 or H.shape[0] != H.shape[1]:
            raise ValueError(f"H has shape {H.shape}; it must be a square matrix")
        s = call.read("s", s, dtype=H.dtype, shape=H.shape[:1])
        y = call.read("y", y, dtype=H.dtype, shape=H.shape[:1])
        if grad is not None:
            grad = call.read("grad", grad, dtype=H.dtype, shape=H.shape[:1])
        H = by_rows(H)
        with uninterrupted():
            status = update_matrix(call.kernels(DENSE, H), H, s, y, grad)
        if not status:
            call.nothing_written()
        return status


def _need_no_intake(H: Any, s: Any, y: Any, grad: Any) -> bool:
    """Whether a `Call` would pass all as they are. It takes as long as an update at n = 100."""
    if type(H) is not np.ndarray or H.ndim != 2 or (dtype := H.dtype) not in FLOATS:
        return False
    n = len(H)
    for vector in (s, y) if grad is None else (s, y, grad):
        if not is_plain(vector, (n,), dtype) or np.may_share_memory(vector, H):
            return False
    return is_plain(H, (n, n), dtype) and H.flags.writeable
