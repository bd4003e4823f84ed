"""An approximate inverse Hessian as a few pairs, for callers whose arrays are checked."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastopt._backend import backend_for
from fastopt._intake import FLOATS
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.buffers import OwnsBuffers, read_like
from fastopt.quasi_newton.status import STATUSES, UpdateStatus
from fastopt_kernels.arrays import Array, ieee_silently, is_device_array, namespace, to_host
from fastopt_kernels.formulas.pairs import UPDATED
from fastopt_kernels.generic.lbfgs import compact_product, stored_rows, two_loop_product
from fastopt_kernels.generic.rows import Rows
from fastopt_kernels.interface.lbfgs import LBFGS, Ring
from fastopt_kernels.interface.two_loop import AUTOMATIC

# Along a pair's y, the compact form subtracts terms that are γ y·y / s·y times the result: its
# "cancellation". Where that could cost 1% of the result in the dtype that a product rounds to, the
# slower two-loop form takes over. BLAS rounds to the pairs' dtype, and fused kernels to float64.
_MOST_CANCELLATION: dict[np.dtype[Any], float] = {
    dtype: 0.01 / float(np.finfo(dtype).eps) for dtype in FLOATS
}


class LimitedInverse(OwnsBuffers):
    """L-BFGS: a ring of pairs, with the small matrices of the compact form.

    Vectors must be contiguous, of shape (n,) and of `dtype`, and the ring's device must be the
    current one. Each pair is stored times the power of two that brings s·y near 1. That is exact
    and leaves H as it is, and it keeps float32 matrix products in range at any scale.

    Args:
        xp: NumPy or CuPy.
        memory: How many pairs to keep.
        fixed_gamma: The multiple of the identity that H starts from, or None to take it from the
            newest pair.
        history_dtype: float32 to store float64 pairs rounded, in a narrow `Ring`.
    """

    UPDATES_WHOLE = False  # Its caller must hold Ctrl-C back.

    def __init__(
        self,
        xp: Any,
        n: int,
        memory: int,
        dtype: DTypeLike,
        fixed_gamma: float | None = None,
        history_dtype: DTypeLike | None = None,
    ) -> None:
        self.n, self.memory = n, memory
        self.dtype = np.dtype(dtype)
        self.history_dtype = self.dtype if history_dtype is None else np.dtype(history_dtype)
        self.is_narrow = self.history_dtype != self.dtype
        self.ring = Ring(
            rows=xp.empty((2 * memory, n), self.history_dtype),
            inverse=xp.zeros((memory, memory)),
            gram=xp.zeros((memory, memory)),
            curvature=xp.zeros(memory),
            scales=xp.ones(2 * memory),
        )
        self.fixed_gamma = fixed_gamma
        self._on_device = is_device_array(self.ring.rows)
        self._absent = xp.empty(0, dtype)
        narrow, wide = _MOST_CANCELLATION[self.dtype], _MOST_CANCELLATION[FLOATS[1]]
        self._most_cancellation = {"generic": narrow, "cpu": wide, "cuda": wide}
        self.clear()

    @property
    def is_empty(self) -> bool:
        return not self.count

    def clear(self) -> None:
        """Forget every pair. Storing one overwrites all that its slot held, so nothing is wiped."""
        self.count = self.next_slot = 0
        self.gamma = self.fixed_gamma or 1.0
        self._stiffness = [0.0] * self.memory  # y·y / s·y, by slot.
        self._cancellation = 0.0

    def update(self, s: Array, y: Array, grad: Array | None = None) -> UpdateStatus:
        """Offer a pair. It waits for a device once."""
        absent = self._absent
        return self._offer(s, y, absent if grad is None else grad, absent, absent)

    def apply(self, v: Array, out: Array) -> None:
        """Write H v to `out`, which must not overlap v."""
        backend = backend_for(on_device=self._on_device)
        if self.count and self._cancellation <= self._most_cancellation[backend]:
            LBFGS.on(backend).lbfgs_product(self.ring, self.count, self.gamma, v, out)
        else:
            self.apply_to_matrix(v[:, None], out[:, None], namespace(v).matmul)

    def update_and_apply(self, s: Array, y: Array, v: Array, out: Array) -> UpdateStatus:
        """The bits of `update` and then `apply`, in two passes over the pairs instead of three.

        `out` may be s or y.
        """
        return self._offer(s, y, self._absent, v, out)

    def apply_to_matrix(self, V: Array, out: Array, matmul: Callable[..., Array]) -> None:
        """Write H V to `out`. Both are (n, p), so for V H pass both transposed."""
        if not self.count:
            with np.errstate(all="ignore"):
                namespace(V).multiply(V, self.gamma, out=out)
        elif self._cancellation <= _MOST_CANCELLATION[self.dtype]:
            compact_product(self.ring, self.count, self.gamma, V, out, matmul)
        else:
            with np.errstate(all="ignore"):
                out[...] = self.two_loop(self.gamma, V, matmul)

    def two_loop(self, start: float | Array, V: Array, matmul: Callable[..., Array]) -> Array:
        """H V in float64, for the H that starts from a multiple of I, or an (n, 1) diagonal."""
        used = self._in_use(self.count)
        return two_loop_product(*self.pairs(), used.inverse, used.curvature, start, V, matmul)

    def pairs(self) -> tuple[Rows, Rows]:
        """S and Y, in the order of their slots."""
        end = 2 * self.count
        return stored_rows(self.ring, slice(0, end, 2)), stored_rows(self.ring, slice(1, end, 2))

    def newest_pair(self) -> Array:
        """Its s and y, as the rows of a new float64 array."""
        first = 2 * ((self.next_slot - 1) % self.memory)
        return self.ring.rows[first : first + 2] * self.ring.scales[first : first + 2, None]

    @ieee_silently
    def todense(self) -> Array:
        """H as a new, exactly symmetric matrix."""
        xp = namespace(self.ring.rows)
        identity = xp.eye(self.n, dtype=self.dtype)
        half = xp.empty_like(identity)
        self.apply_to_matrix(identity, half, xp.matmul)
        half *= 0.5
        return xp.add(half, half.T, out=identity)

    def state(self) -> dict[str, Any]:
        """Copies of all that is in use. Slots keep their order, since it decides the rounding."""
        used = self._in_use(self.count)
        return {
            "n_pairs": self.count,
            "next_slot": self.next_slot,
            "current_gamma": self.gamma,
            "rows": used.rows.copy(),
            "inverse": used.inverse.copy(),
            "gram": used.gram.copy(),
            "curvature": used.curvature.copy(),
            "scales": used.scales.copy() if self.is_narrow else None,
        }

    def load(self, saved: SavedFields, key: str) -> None:
        """Take over the `state()` that was saved under this key. This must be a new object."""
        saved = saved.section(key).completed("pairs")
        count, next_slot = saved.count("n_pairs"), saved.count("next_slot")
        if not (next_slot < count == self.memory or next_slot == count < self.memory):
            raise ValueError(
                f"{saved.name} has {count} pairs and next slot {next_slot}, "
                f"which a memory of {self.memory} cannot have"
            )
        gamma = saved.number("current_gamma", above=0)
        used = self._in_use(count)
        used.rows[...] = read_like(saved, "rows", used.rows)
        used.inverse[...] = read_like(saved, "inverse", used.inverse)
        used.gram[...] = read_like(saved, "gram", used.gram)
        used.curvature[...] = read_like(saved, "curvature", used.curvature)
        if self.is_narrow:
            used.scales[...] = read_like(saved, "scales", used.scales)
        self.count, self.next_slot, self.gamma = count, next_slot, self.fixed_gamma or gamma
        with np.errstate(all="ignore"):
            self._stiffness[:count] = to_host(used.gram.diagonal() / used.curvature).tolist()
        self._cancellation = self.gamma * max(self._stiffness)

    def _in_use(self, count: int) -> Ring:
        rows, inverse, gram, curvature, scales = self.ring
        used, corner = slice(2 * count), (slice(count), slice(count))
        return Ring(rows[used], inverse[corner], gram[corner], curvature[:count], scales[used])

    def _offer(self, s: Array, y: Array, grad: Array, v: Array, out: Array) -> UpdateStatus:
        backend, slot = backend_for(on_device=self._on_device), self.next_slot
        status, gamma, stiffness = LBFGS.on(backend).lbfgs_update(
            self.ring, self.count, slot, self.fixed_gamma or AUTOMATIC, s, y, grad, v, out
        )
        if status == UPDATED:
            self.count, self.next_slot = max(self.count, slot + 1), (slot + 1) % self.memory
            self.gamma, self._stiffness[slot] = gamma, stiffness
            self._cancellation = gamma * max(self._stiffness)
        if v.size and (status != UPDATED or self._cancellation > self._most_cancellation[backend]):
            self.apply(v, out)
        return STATUSES[status]
