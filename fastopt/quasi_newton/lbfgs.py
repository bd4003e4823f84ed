"""The limited-memory BFGS approximation of an inverse Hessian, as an operator and as a function."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
from numpy.typing import DTypeLike

from fastopt import _checks
from fastopt._atomic import StepLock, uninterrupted
from fastopt._intake import FLOATS, Call, is_plain, views
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt.quasi_newton.status import UpdateStatus
from fastopt_kernels.arrays import Array, ieee_silently, is_aligned
from fastopt_kernels.interface.two_loop import AUTOMATIC, TWO_LOOP

_FAULTS = {
    UpdateStatus.NON_FINITE: "has an infinite or NaN entry; every pair must be finite",
    UpdateStatus.NONPOSITIVE_CURVATURE: "has s·y <= 0; leave it out, or damp it first",
    UpdateStatus.OVERFLOW: "is too large or too small: its dot products must fit in a float64",
}


class LBFGS:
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

    Example:
        >>> import fastopt
        >>> H = fastopt.LBFGS(2, memory=5)
        >>> H.update([1.0, 0.0], [2.0, 0.0])
        <UpdateStatus.UPDATED: 0>
        >>> H @ [2.0, 4.0]
        array([1., 2.])
    """

    __array_ufunc__ = None  # Makes NumPy and CuPy leave `V @ H` to us.

    def __init__(
        self,
        n: int,
        *,
        memory: int = 10,
        gamma: float | Literal["auto"] = "auto",
        dtype: DTypeLike | None = None,
    ) -> None:
        self._n = _checks.count("n", n)
        self._memory = _checks.count("memory", memory)
        self._fixed_gamma = _fixed_gamma("gamma", gamma)
        self._dtype = float_dtype("dtype", dtype)
        self._inverse: LimitedInverse | None = None
        # A small array of the first pair's kind and device. Until it is set, any device will do.
        self._like: Any = None
        self._device: int | None = None
        self._lock = StepLock()

    @property
    def shape(self) -> tuple[int, int]:
        return self._n, self._n

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The dtype of products, or None while it is still left to the first pair."""
        return self._dtype

    @property
    def n_pairs(self) -> int:
        """How many pairs are stored."""
        return self._inverse.count if self._inverse else 0

    @property
    def gamma(self) -> float:
        """The γ now in force."""
        return self._inverse.gamma if self._inverse else self._fixed_gamma or 1.0

    def __repr__(self) -> str:
        return f"<LBFGS n={self._n}, {self.n_pairs} of {self._memory} pairs, dtype={self._dtype}>"

    def update(self, s: Any, y: Any, *, grad: Any = None) -> UpdateStatus:
        """Copy in a pair, in place of the oldest if the memory is full.

        Args:
            s: The step, of shape (n,).
            y: The change in the gradient over that step.
            grad: If given, the pair is skipped unless s·y > 1e-4 (s·s) ‖grad‖.

        Returns:
            A status that is true if the pair was stored. Otherwise nothing has changed.
        """
        with self._lock, Call(s=s, y=y, grad=grad, H=self._like) as call:
            s = call.read("s", s, dtype=self._dtype, shape=(self._n,))
            y = call.read("y", y, like=s)
            if grad is not None:
                grad = call.read("grad", grad, like=s)
            inverse = self._inverse_for(call, "the pair") or self._new_inverse(call.xp, s.dtype)
            with uninterrupted():
                status = inverse.update(s, y, grad)
                if status and self._like is None:
                    self._fix_device(call, inverse)
            return status

    def matvec(self, v: Any, out: Any = None) -> Any:
        """H v, for a vector (n,) or a matrix (n, p).

        Args:
            v: What to multiply. It is converted to H's dtype.
            out: Receives the result, and is returned. It must have v's shape and H's dtype, and
                must not overlap v.
        """
        with self._lock:
            if out is None and self._inverse and self._needs_no_intake(v):
                product = np.empty(self._n, v.dtype)
                self._inverse.apply(v, product)
                return product
        with self._lock, Call(v=v, out=out, H=self._like) as call:
            v = call.read("v", v, dtype=self._dtype, any_layout=True)
            if not 1 <= v.ndim <= 2 or len(v) != self._n:
                raise _wrong_operand("v", v, f"({self._n},) or ({self._n}, p)")
            if out is None:
                return call.result(self._multiply(call, "v", v))
            target = call.written("out", out, like=v)
            call.refuse_overlaps()
            self._multiply(call, "v", v, target)
            return out

    def __matmul__(self, v: Any) -> Any:
        return self.matvec(v)

    def __rmatmul__(self, v: Any) -> Any:
        with self._lock, Call(v=v, H=self._like) as call:
            v = call.read("v", v, dtype=self._dtype, any_layout=True)
            if not 1 <= v.ndim <= 2 or v.shape[-1] != self._n:
                raise _wrong_operand("v", v, f"({self._n},) or (p, {self._n})")
            product = self._multiply(call, "v", v.T, call.xp.empty(v.shape, v.dtype).T)
            return call.result(product.T)

    # H is symmetric. SciPy looks for these names.
    rmatvec = rmatmat = matvec

    @ieee_silently
    def todense(self) -> Any:
        """H as an exactly symmetric (n, n) array, of the kind that the first pair was."""
        with self._lock, Call(H=self._like) as call:
            identity = call.xp.eye(self._n, dtype=self._dtype or FLOATS[1])
            half = call.xp.empty_like(identity)
            inverse = self._inverse or self._new_inverse(call.xp, identity.dtype)
            inverse.apply_to_matrix(identity, half, call.xp.matmul)
            half *= 0.5
            return call.result(call.xp.add(half, half.T, out=identity))

    def clear(self) -> None:
        """Forget every pair. The dtype, the device and the storage remain."""
        with self._lock, uninterrupted():
            if self._inverse:
                self._inverse.clear()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the settings and the pairs, for `load_state_dict` or `save_state`."""
        with self._lock, Call(H=self._like):
            return {
                "kind": "LBFGS",
                "n": self._n,
                "memory": self._memory,
                "gamma": self._fixed_gamma or "auto",
                "dtype": None if self._dtype is None else self._dtype.name,
                "history": self._inverse.state() if self._inverse else None,
            }

    def load_state_dict(self, state: Any) -> None:
        """Go on, bit for bit, from the `state_dict()` of an LBFGS with this n and memory.

        The saved `gamma` replaces this one's. If this object has no device yet, the pairs move to
        that of the next array that it is given.
        """
        saved = SavedFields(state, "LBFGS")
        for key, own in (("n", self._n), ("memory", self._memory)):
            if saved.count(key) != own:
                raise ValueError(f"state has {key}={saved[key]}, but this LBFGS has {key}={own}")
        fixed_gamma = _fixed_gamma("state['gamma']", saved["gamma"])
        dtype = float_dtype("state['dtype']", saved["dtype"])
        if dtype is not None and self._dtype is not None and dtype != self._dtype:
            raise TypeError(f"state has dtype {dtype}, but this LBFGS has dtype {self._dtype}")
        inverse = None
        if saved["history"] is not None:
            if dtype is None:
                raise ValueError("state has pairs, so its dtype must not be None")
            with Call(H=self._like) as call:
                inverse = LimitedInverse(call.xp, self._n, self._memory, dtype, fixed_gamma)
                inverse.load(saved, "history")
        with self._lock, uninterrupted():
            self._fixed_gamma, self._inverse = fixed_gamma, inverse
            self._dtype = dtype or self._dtype
            if inverse is None:
                self._like = None

    @classmethod
    def _wrapping(cls, inverse: LimitedInverse) -> LBFGS:
        """The public face of the pairs that a solver has gathered."""
        gamma: float | Literal["auto"] = inverse.fixed_gamma or "auto"
        operator = cls(inverse.ring.rows.shape[1], memory=inverse.memory, gamma=gamma)
        operator._fix_device(Call(rows=inverse.ring.rows), inverse)
        return operator

    def _needs_no_intake(self, v: Any) -> bool:
        """Whether a `Call` would pass v as it is. It takes as long as a product at n = 1000."""
        on_host = self._like is not None and self._device is None
        return on_host and is_plain(v, (self._n,), self._dtype)

    def _multiply(self, call: Call, name: str, v: Array, out: Array | None = None) -> Array:
        """H v for a checked operand of H's dtype. It and `out` may have any strides."""
        inverse = self._inverse_for(call, name)
        if out is None:
            out = call.xp.empty(v.shape, v.dtype)
        if inverse is None:
            with np.errstate(all="ignore"):
                return call.xp.multiply(v, self.gamma, out=out)
        if self._like is None:
            self._fix_device(call, inverse)
        if v.ndim == 2:
            inverse.apply_to_matrix(v, out, call.xp.matmul)
        elif out.flags.c_contiguous and is_aligned(out):
            inverse.apply(v if v.flags.c_contiguous else v.copy(), out)
        else:
            out[...] = self._multiply(call, name, v)
        return out

    def _inverse_for(self, call: Call, name: str) -> LimitedInverse | None:
        """The pairs on the call's device. Only loaded pairs that are not yet used may move."""
        if self._like is None:
            if self._inverse and call.device is not None:
                moved = self._new_inverse(call.xp, self._inverse.dtype)
                moved.load(SavedFields({"history": self._inverse.state()}), "history")
                return moved
        elif call.device != self._device:
            raise ValueError(
                f"{name} is on {views.describe_device(call.device)}, but H is on "
                f"{views.describe_device(self._device)}; they must be on one device"
            )
        return self._inverse

    def _new_inverse(self, xp: Any, dtype: DTypeLike) -> LimitedInverse:
        return LimitedInverse(xp, self._n, self._memory, dtype, self._fixed_gamma)

    def _fix_device(self, call: Call, inverse: LimitedInverse) -> None:
        """Keep these pairs, and from now on their dtype and the call's device and kind of array."""
        like = call.result(call.xp.empty(1, inverse.dtype))
        self._inverse, self._dtype = inverse, inverse.dtype
        self._device, self._like = call.device, like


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
    fixed_gamma = _fixed_gamma("gamma", gamma)
    with Call(v=v, S=S, Y=Y) as call:
        S = call.read("S", S)
        if S.ndim != 2:
            raise _wrong_operand("S", S, "(m, n), with one pair in each row")
        Y = call.read("Y", Y, like=S)
        v = call.read("v", v, dtype=S.dtype)
        n = S.shape[1]
        if not 1 <= v.ndim <= 2 or len(v) != n:
            raise _wrong_operand("v", v, f"({n},) or ({n}, p), since S has shape {S.shape}")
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


def _fixed_gamma(name: str, gamma: object) -> float | None:
    if not isinstance(gamma, str):
        return _checks.number(name, gamma, above=0)
    if gamma != "auto":
        raise ValueError(f"{name} must be 'auto' or a positive number, got {gamma!r}")
    return None


def float_dtype(name: str, dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if "torch." in str(dtype) else dtype)
    except TypeError:
        found = None
    if found is None or found not in FLOATS:
        raise TypeError(f"{name} must be float32 or float64, got {dtype!r}")
    return found


def _wrong_operand(name: str, array: Array, needed: str) -> ValueError:
    return ValueError(f"{name} has shape {array.shape}; it must have shape {needed}")
