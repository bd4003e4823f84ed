"""What `BFGS` and `LBFGS` share: their members, which check arrays and take the lock."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from fastopt import _checks
from fastopt._atomic import StepLock, uninterrupted
from fastopt._intake import FLOATS, Call, is_plain, views
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt.quasi_newton.packed import PackedInverse
from fastopt.quasi_newton.settings import checked_gamma, float_dtype
from fastopt.quasi_newton.status import UpdateStatus
from fastopt_kernels.arrays import Array

Inverse = TypeVar("Inverse", LimitedInverse, PackedInverse)


class InverseHessian(ABC, Generic[Inverse]):
    """An approximate inverse Hessian H, whose storage is made when its first pair is accepted."""

    __array_ufunc__ = None  # Makes NumPy and CuPy leave `V @ H` to us.
    _KIND: ClassVar[str]

    def __init__(self, n: int, gamma: object, dtype: DTypeLike | None) -> None:
        self._n = _checks.count("n", n)
        self._fixed_gamma = checked_gamma("gamma", gamma)
        self._dtype = float_dtype("dtype", dtype)
        self._inverse: Inverse | None = None
        # A small array of the first pair's kind and device. Until it is set, any device will do.
        self._like: Any = None
        self._device: int | None = None
        self._lock = StepLock()

    @abstractmethod
    def _new_inverse(self, xp: Any, dtype: DTypeLike, fixed_gamma: float | None) -> Inverse:
        """Storage with no pairs."""

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The saved entries that must be the same in the object that loads them."""

    @abstractmethod
    def _history(self, inverse: Inverse) -> dict[str, Any] | None:
        """A copy of what has been learnt."""

    @abstractmethod
    def _load_history(self, inverse: Inverse, saved: SavedFields) -> None:
        """Fill new storage from the entry "history"."""

    @property
    def shape(self) -> tuple[int, int]:
        return self._n, self._n

    @property
    def dtype(self) -> np.dtype[Any] | None:
        """The dtype of products, or None while it is still left to the first pair."""
        return self._dtype

    @property
    def n_pairs(self) -> int:
        """How many pairs H is built from."""
        return self._inverse.count if self._inverse else 0

    @property
    def gamma(self) -> float:
        """The γ now in force."""
        return self._inverse.gamma if self._inverse else self._fixed_gamma or 1.0

    def update(self, s: Any, y: Any, *, grad: Any = None) -> UpdateStatus:
        """Take in a pair, so that H y = s. A full `LBFGS` drops its oldest.

        Args:
            s: The step, of shape (n,).
            y: The change in the gradient over that step.
            grad: If given, the pair is skipped unless s·y > 1e-4 (s·s) ‖grad‖.

        Returns:
            A status that is true if the pair was used. Otherwise nothing has changed.
        """
        with self._lock:
            plain = grad is None and self._needs_no_intake(s) and self._needs_no_intake(y)
            if plain and self._inverse:
                if self._inverse.UPDATES_WHOLE:
                    return self._inverse.update(s, y)
                with uninterrupted():
                    return self._inverse.update(s, y)
        with self._lock, Call(s=s, y=y, grad=grad, H=self._like) as call:
            s = call.read("s", s, dtype=self._dtype, shape=(self._n,))
            y = call.read("y", y, like=s)
            if grad is not None:
                grad = call.read("grad", grad, like=s)
            inverse = self._inverse_for(call, "the pair")
            inverse = inverse or self._new_inverse(call.xp, s.dtype, self._fixed_gamma)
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
                raise wrong_operand("v", v, f"({self._n},) or ({self._n}, p)")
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
                raise wrong_operand("v", v, f"({self._n},) or (p, {self._n})")
            product = self._multiply(call, "v", v.T, call.xp.empty(v.shape, v.dtype).T)
            return call.result(product.T)

    # H is symmetric. SciPy looks for these names.
    rmatvec = rmatmat = matvec

    def todense(self) -> Any:
        """H as an exactly symmetric (n, n) array, of the kind that the first pair was."""
        with self._lock, Call(H=self._like) as call:
            if self._inverse:
                return call.result(self._inverse.todense())
            with np.errstate(all="ignore"):
                return np.diag(np.full(self._n, self.gamma, self._dtype or FLOATS[1]))

    def clear(self) -> None:
        """Forget every pair. The dtype, the device and the storage remain."""
        with self._lock, uninterrupted():
            if self._inverse:
                self._inverse.clear()

    def state_dict(self) -> dict[str, Any]:
        """A copy of H and its settings, for `load_state_dict` or `save_state`."""
        with self._lock, Call(H=self._like):
            return {
                "kind": self._KIND,
                **self._settings(),
                "gamma": self._fixed_gamma or "auto",
                "dtype": None if self._dtype is None else self._dtype.name,
                "history": self._history(self._inverse) if self._inverse else None,
            }

    def load_state_dict(self, state: Any) -> None:
        """Go on, bit for bit, from the `state_dict()` of an object with these sizes.

        The saved `gamma` replaces this one's. If this object has no device yet, H moves to that
        of the next array that it is given.
        """
        kind = self._KIND
        saved = SavedFields(state, kind)
        for key, own in self._settings().items():
            if (saved.count(key) if isinstance(own, int) else saved[key]) != own:
                raise ValueError(f"state has {key}={saved[key]}, but this {kind} has {key}={own}")
        fixed_gamma = checked_gamma("state['gamma']", saved["gamma"])
        dtype = float_dtype("state['dtype']", saved["dtype"])
        if dtype is not None and self._dtype is not None and dtype != self._dtype:
            raise TypeError(f"state has dtype {dtype}, but this {kind} has dtype {self._dtype}")
        inverse = None
        if saved["history"] is not None:
            if dtype is None:
                raise ValueError("state has pairs, so its dtype must not be None")
            with Call(H=self._like) as call:
                inverse = self._new_inverse(call.xp, dtype, fixed_gamma)
                self._load_history(inverse, saved)
        with self._lock, uninterrupted():
            self._fixed_gamma, self._inverse = fixed_gamma, inverse
            self._dtype = dtype or self._dtype
            if inverse is None:
                self._like = None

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
        elif out.flags.c_contiguous:
            inverse.apply(v if v.flags.c_contiguous else v.copy(), out)
        else:
            out[...] = self._multiply(call, name, v)
        return out

    def _inverse_for(self, call: Call, name: str) -> Inverse | None:
        """The storage on the call's device. It may move only if it is loaded and not yet used."""
        if self._like is None:
            if self._inverse and call.device is not None:
                moved = self._new_inverse(call.xp, self._inverse.dtype, self._fixed_gamma)
                if (history := self._history(self._inverse)) is not None:
                    self._load_history(moved, SavedFields({"history": history}))
                return moved
        elif call.device != self._device:
            raise ValueError(
                f"{name} is on {views.describe_device(call.device)}, but H is on "
                f"{views.describe_device(self._device)}; they must be on one device"
            )
        return self._inverse

    def _fix_device(self, call: Call, inverse: Inverse) -> None:
        """Keep this storage, and from now on its dtype and the call's device and kind of array."""
        like = call.result(call.xp.empty(1, inverse.dtype))
        self._inverse, self._dtype = inverse, inverse.dtype
        self._device, self._like = call.device, like


def wrong_operand(name: str, array: Array, needed: str) -> ValueError:
    return ValueError(f"{name} has shape {array.shape}; it must have shape {needed}")
