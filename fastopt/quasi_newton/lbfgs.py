"""The limited-memory BFGS approximation of an inverse Hessian, as an operator and as a function."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from fastopt import _checks
from fastopt._intake import Call
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt.quasi_newton.operator import InverseHessian, wrong_operand
from fastopt.quasi_newton.settings import checked_gamma, checked_history_dtype
from fastopt.quasi_newton.status import UpdateStatus
from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.two_loop import AUTOMATIC, TWO_LOOP

_FAULTS = {
    UpdateStatus.NON_FINITE: "has an infinite or NaN entry; every pair must be finite",
    UpdateStatus.NONPOSITIVE_CURVATURE: "has s·y <= 0; leave it out, or damp it first",
    UpdateStatus.OVERFLOW: "is too large or too small: its dot products must fit in a float64",
}


class LBFGS(InverseHessian[LimitedInverse]):
    """An approximate inverse Hessian H, built by BFGS from γI and the newest few pairs.

    With the pairs as the rows of S and Y, R the upper triangle of S Yᵀ and D its diagonal, this is
    the compact form of Byrd, Nocedal and Schnabel (1994)::

        Z = R⁻¹ S V
        H V = γV + Sᵀ R⁻ᵀ ((D + γ Y Yᵀ) Z - γ Y V) - γ Yᵀ Z

    An update reads the pairs once, and a product twice. `H @ v`, `H @ V` and `V @ H` all work, and
    so does `scipy.sparse.linalg.aslinearoperator(H)`.

    Args:
        n: The dimension.
        memory: How many pairs to keep. It may exceed n.
        gamma: A fixed γ, or "auto" for s·y / y·y of the newest pair, and 1 until there is one.
            SciPy's `LbfgsInvHessProduct` has `gamma=1`.
        dtype: That of the pairs and of products. By default it comes from the first pair that is
            accepted, as the device always does.
        history_dtype: "float32" stores float64 pairs rounded to float32's digits, in half the
            memory and at float64's range. H is then exactly that of the rounded pairs.

    Example:
        >>> import fastopt
        >>> H = fastopt.LBFGS(2, memory=5)
        >>> H.update([1.0, 0.0], [2.0, 0.0])
        <UpdateStatus.UPDATED: 0>
        >>> H @ [2.0, 4.0]
        array([1., 2.])
    """

    _KIND = "LBFGS"

    def __init__(
        self,
        n: int,
        *,
        memory: int = 10,
        gamma: float | Literal["auto"] = "auto",
        dtype: DTypeLike | None = None,
        history_dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__(n, gamma, dtype)
        self._memory = _checks.count("memory", memory)
        self._history_dtype = checked_history_dtype(history_dtype)

    def __repr__(self) -> str:
        return f"<LBFGS n={self._n}, {self.n_pairs} of {self._memory} pairs, dtype={self._dtype}>"

    @classmethod
    def _wrapping(cls, inverse: LimitedInverse, like: Any = None) -> LBFGS:
        """The pairs that a solver has gathered, for arrays of the kind and device of `like`."""
        narrow = inverse.history_dtype if inverse.is_narrow else None
        operator = cls(inverse.n, memory=inverse.memory, history_dtype=narrow)
        operator._fix_device(Call(like=inverse.ring.rows if like is None else like), inverse)
        return operator

    def _new_inverse(self, xp: Any, dtype: DTypeLike, fixed_gamma: float | None) -> LimitedInverse:
        return LimitedInverse(xp, self._n, self._memory, dtype, fixed_gamma, self._history_dtype)

    def _settings(self) -> dict[str, Any]:
        history_dtype = None if self._history_dtype is None else self._history_dtype.name
        return {"n": self._n, "memory": self._memory, "history_dtype": history_dtype}

    def _history(self, inverse: LimitedInverse) -> dict[str, Any]:
        return inverse.state()

    def _load_history(self, inverse: LimitedInverse, saved: SavedFields) -> None:
        inverse.load(saved, "history")


def lbfgs_hv(S: Any, Y: Any, v: Any, *, gamma: float | Literal["auto"] = "auto") -> Any:
    """H v for the L-BFGS matrix of these pairs, with no state kept.

    The result is that of giving each pair in turn to an empty `LBFGS`, which is the faster for
    several products with the same pairs.

    Args:
        S: The steps, of shape (m, n), oldest first.
        Y: The changes in the gradient, likewise.
        v: A vector (n,) or a matrix (n, p). It is converted to the dtype of S.
        gamma: H starts from γI. "auto" is s·y / y·y of the newest pair, or 1 if there is none.

    Raises:
        ValueError: If a pair is not finite, has s·y ≤ 0, or is out of range. On a device, where
            raising would mean waiting for the result, the whole result is NaN instead.

    Example:
        >>> import fastopt
        >>> fastopt.lbfgs_hv([[1.0, 0.0]], [[2.0, 0.0]], [2.0, 4.0])
        array([1., 2.])
    """
    fixed_gamma = checked_gamma("gamma", gamma)
    with Call(v=v, S=S, Y=Y) as call:
        S = call.read("S", S)
        if S.ndim != 2:
            raise wrong_operand("S", S, "(m, n), with one pair in each row")
        Y = call.read("Y", Y, like=S)
        v = call.read("v", v, dtype=S.dtype)
        n = S.shape[1]
        if not 1 <= v.ndim <= 2 or len(v) != n:
            raise wrong_operand("v", v, f"({n},) or ({n}, p), since S has shape {S.shape}")
        if not S.size:
            with np.errstate(all="ignore"):
                return call.result(v * (fixed_gamma or 1.0))
        gamma = fixed_gamma or AUTOMATIC
        if v.size == n:
            product = call.kernels(TWO_LOOP).lbfgs_hv(S, Y, v.reshape(n), gamma).reshape(v.shape)
        else:
            product = TWO_LOOP.on("generic").lbfgs_hv(S, Y, v, gamma)
        if call.device is None and product.size and math.isnan(product.flat[0]):
            _refuse_unusable_pairs(S, Y, fixed_gamma)
        return call.result(product)


def _refuse_unusable_pairs(S: Array, Y: Array, fixed_gamma: float | None) -> None:
    """Name the pair behind a NaN product. If there is none, the NaN came from the operand."""
    for row, (s, y) in enumerate(zip(S, Y, strict=True)):
        gamma = fixed_gamma if row == len(S) - 1 else 1.0  # Only the newest pair sets it.
        trial = LimitedInverse(np, s.size, 1, "float64", gamma)
        if not (status := trial.update(s.astype(float), y.astype(float))):
            raise ValueError(f"the pair S[{row}], Y[{row}] {_FAULTS[status]}")
