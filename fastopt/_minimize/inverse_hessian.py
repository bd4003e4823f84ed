"""The two kinds of curvature that `minimize` can learn, behind one interface.

Both skip a pair that would spoil H, as one with s·y <= 0 would.
"""

from __future__ import annotations

import math
from typing import Any, Protocol

import numpy as np

from fastopt._intake import Call
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.bfgs import LARGEST, propose_bfgs
from fastopt.quasi_newton.history import History
from fastopt.quasi_newton.lbfgs import LBFGS
from fastopt_kernels.arrays import Array, namespace, to_host
from fastopt_kernels.interface.bfgs import BFGS

_DEFAULT_MEMORY = 10


class InverseHessian(Protocol):
    """An approximation H, for flat vectors of one length, dtype and device."""

    method: str

    @property
    def is_empty(self) -> bool:
        """Whether it holds no pair, and so knows nothing of the objective's scale."""

    def learn_and_apply(self, s: Array, y: Array, v: Array, out: Array) -> None:
        """Offer a pair, and then write H v to `out`, which may be s, unless H is still empty."""

    def forget(self) -> None:
        """Become empty."""

    def operator(self) -> Any:
        """H as something that can be multiplied with `@`. It is not a copy."""

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that has been learnt."""

    def load(self, saved: SavedFields) -> None:
        """Take over a `state_dict()`."""


class LimitedMemory:
    """L-BFGS from the newest `memory` pairs. None means the default, or whatever is loaded."""

    method = "lbfgs"

    def __init__(self, like: Array, memory: int | None) -> None:
        self._requested = memory
        self._history = History(namespace(like), like.size, memory or _DEFAULT_MEMORY, like.dtype)

    @property
    def is_empty(self) -> bool:
        return not self._history.count

    def learn_and_apply(self, s: Array, y: Array, v: Array, out: Array) -> None:
        self._history.update_and_apply(s, y, v, out)

    def forget(self) -> None:
        self._history.clear()

    def operator(self) -> LBFGS:
        return LBFGS._wrapping(Call(rows=self._history.ring.rows), self._history)

    def state_dict(self) -> dict[str, Any]:
        return {"memory": self._history.memory, **self._history.state()}

    def load(self, saved: SavedFields) -> None:
        memory = saved.count("memory", at_least=1)
        if self._requested not in (None, memory):
            raise ValueError(
                f"resume comes from memory={memory}, but memory is {self._requested}; "
                "they must agree"
            )
        if memory != self._history.memory:
            rows = self._history.ring.rows
            self._history = History(namespace(rows), rows.shape[1], memory, rows.dtype)
        self._history.load(saved)


class Dense:
    """BFGS on an n × n matrix, which starts from (s·y / y·y) I for the first pair."""

    method = "bfgs"

    def __init__(self, like: Array) -> None:
        self._matrix = namespace(like).eye(like.size, dtype=like.dtype)
        self.is_empty = True

    def learn_and_apply(self, s: Array, y: Array, v: Array, out: Array) -> None:
        H = self._matrix
        if self.is_empty:
            gamma = _scale_of(s, y)
            if not 0 < gamma <= LARGEST[H.dtype]:
                return
            self._set_diagonal(gamma)
        kernels = Call(H=H).kernels(BFGS)
        status, commit = propose_bfgs(kernels, H, s, y, None)
        commit()
        self.is_empty &= not status
        out[...] = kernels.dense_product(H, v)

    def forget(self) -> None:
        if not self.is_empty:
            self._matrix[...] = 0
            self._set_diagonal(1.0)
            self.is_empty = True

    def operator(self) -> Array:
        return self._matrix

    def state_dict(self) -> dict[str, Any]:
        return {"matrix": None if self.is_empty else self._matrix.copy()}

    def load(self, saved: SavedFields) -> None:
        if saved["matrix"] is not None:
            matrix = saved.array("matrix", shape=self._matrix.shape, dtype=self._matrix.dtype)
            if not np.isfinite(matrix).all():
                raise ValueError(f"{saved.name}['matrix'] has entries that are not finite")
            self._matrix, self.is_empty = namespace(self._matrix).asarray(matrix), False

    def _set_diagonal(self, value: float) -> None:
        self._matrix.reshape(-1)[:: len(self._matrix) + 1] = value


@np.errstate(all="ignore")
def _scale_of(s: Array, y: Array) -> float:
    wide = y.astype("float64")
    sy, yy = to_host(namespace(y).stack([(wide * s).sum(), (wide * wide).sum()])).tolist()
    return float(sy / yy) if yy else math.inf
