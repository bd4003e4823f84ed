"""The pairs of an L-BFGS approximation, for callers whose arrays are already checked."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastopt._backend import backend_for
from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.bfgs import LARGEST, Proposal, UpdateStatus, judge_pair
from fastopt_kernels.arrays import Array, is_device_array, namespace, to_host
from fastopt_kernels.generic.lbfgs import matrix_product
from fastopt_kernels.interface.lbfgs import LBFGS, Lbfgs, Placement, Ring, Summary


class History:
    """A ring of pairs with the small matrices of the compact form.

    Vectors must be contiguous, of shape (n,) and of the ring's dtype, and its device must be the
    current one. Each pair is stored times the power of two that brings s·y near 1. That is exact
    and leaves H as it is, and it keeps float32 matrix products in range at any scale.

    Args:
        xp: NumPy or CuPy.
        n: The dimension.
        memory: How many pairs to keep.
        dtype: That of the pairs and of products.
        fixed_gamma: The multiple of the identity that H starts from, or None to take it from the
            newest pair.
    """

    def __init__(
        self, xp: Any, n: int, memory: int, dtype: DTypeLike, fixed_gamma: float | None = None
    ) -> None:
        square = (memory, memory)
        self.ring = Ring(
            xp.empty((2 * memory, n), dtype), xp.zeros(square), xp.zeros(square), xp.zeros(memory)
        )
        self.memory = memory
        self.dtype = np.dtype(dtype)
        self.fixed_gamma = fixed_gamma
        self._on_device = is_device_array(self.ring.rows)
        self.clear()

    def clear(self) -> None:
        """Forget every pair. Storing one overwrites all that its slot held, so nothing is wiped."""
        self.count = 0
        self.next_slot = 0
        self.gamma = self.fixed_gamma or 1.0

    def update(self, s: Array, y: Array, grad: Array | None = None) -> UpdateStatus:
        """Offer a pair. It waits for a device once."""
        status, commit = self.propose(s, y, grad)
        commit()
        return status

    def propose(self, s: Array, y: Array, grad: Array | None = None) -> Proposal:
        """Judge a pair now, and store it only when the proposal is committed."""
        return self._measure(s, y, s[:0] if grad is None else grad, s[:0])[0]

    def apply(self, v: Array, out: Array, scale: float = 1.0) -> None:
        """Write scale · H v to `out`, which must not overlap v."""
        self._kernels().lbfgs_product(self.ring, self.count, self.gamma, scale, v, out)

    def update_and_apply(
        self, s: Array, y: Array, v: Array, out: Array, scale: float = 1.0
    ) -> UpdateStatus:
        """The bits of `update` and then `apply`, in two passes over the pairs instead of three.

        `out` may be s or y.
        """
        slot = self.next_slot
        (status, commit), learnt = self._measure(s, y, s[:0], v)
        commit()
        if status:
            finish = self._kernels().lbfgs_finish_product
            finish(self.ring, self.count, slot, learnt, self.gamma, scale, v, out)
        else:
            self.apply(v, out, scale)
        return status

    def apply_to_matrix(
        self, V: Array, out: Array, scale: float = 1.0, matmul: Callable[..., Array] | None = None
    ) -> None:
        """Write scale · H V to `out`. Both are (n, p), so for V H pass both transposed.

        Every matrix product goes through `matmul`, which is the array module's by default. Nothing
        as large as V is allocated if scale · gamma is 1.
        """
        if self.count:
            matrix_product(self.ring, self.count, self.gamma, scale, V, out, matmul)
        else:
            with np.errstate(all="ignore"):
                out[...] = V
                out *= scale * self.gamma

    def state(self) -> dict[str, Any]:
        """Copies of all that is in use. Slots keep their order, since it decides the rounding."""
        k = self.count
        return {
            "n_pairs": k,
            "next_slot": self.next_slot,
            "current_gamma": self.gamma,
            "rows": self.ring.rows[: 2 * k].copy(),
            "inverse": self.ring.inverse[:k, :k].copy(),
            "gram": self.ring.gram[:k, :k].copy(),
            "curvature": self.ring.curvature[:k].copy(),
        }

    def load(self, saved: SavedFields) -> None:
        """Take over a `state()` of the same sizes and dtype, after checking the whole of it."""
        k, next_slot = saved.count("n_pairs"), saved.count("next_slot")
        if not (next_slot < k == self.memory or next_slot == k < self.memory):
            raise ValueError(
                f"{saved.name} has {k} pairs and next slot {next_slot}, "
                f"which a memory of {self.memory} cannot have"
            )
        gamma = saved.number("current_gamma", above=0)
        used = Ring(
            saved.array("rows", shape=(2 * k, self.ring.rows.shape[1]), dtype=self.dtype),
            saved.array("inverse", shape=(k, k), dtype="float64"),
            saved.array("gram", shape=(k, k), dtype="float64"),
            saved.array("curvature", shape=(k,), dtype="float64"),
        )
        for name, array in used._asdict().items():
            if not np.isfinite(array).all():
                raise ValueError(f"{saved.name}[{name!r}] has entries that are not finite")
        self._fill(used, k, next_slot, self.fixed_gamma or gamma)

    def copy_to(self, xp: Any) -> History:
        """A copy of a history on the host, in this array module's current device."""
        copy = History(xp, self.ring.rows.shape[1], self.memory, self.dtype, self.fixed_gamma)
        used = self.ring._replace(rows=self.ring.rows[: 2 * self.count])
        copy._fill(used, self.count, self.next_slot, self.gamma)
        return copy

    def _fill(self, used: Ring, count: int, next_slot: int, gamma: float) -> None:
        xp = namespace(self.ring.rows)
        for target, source in zip(self.ring, used, strict=True):
            target[tuple(map(slice, source.shape))] = xp.asarray(source)
        self.count, self.next_slot, self.gamma = count, next_slot, gamma

    def _kernels(self) -> Lbfgs:
        return LBFGS.on(backend_for(on_device=self._on_device))

    def _measure(self, s: Array, y: Array, grad: Array, v: Array) -> tuple[Proposal, Array]:
        kernels, slot = self._kernels(), self.next_slot
        numbers, border, learnt = kernels.lbfgs_border(self.ring, self.count, slot, s, y, grad, v)
        finite, sy, ss, yy, grad_norm, border_size = Summary(*to_host(numbers).tolist())
        gamma = self.fixed_gamma or (sy / yy if yy else math.inf)
        scale = math.ldexp(1.0, -(math.frexp(sy)[1] // 2))
        fits = (
            0 < sy < math.inf
            and 0 < gamma < math.inf
            and math.isfinite(1 / sy + 4 * border_size * scale + yy * scale * scale)
            and math.sqrt(max(ss, yy)) * scale <= LARGEST[self.dtype]
        )
        status = judge_pair(finite, sy, ss, grad_norm, fits)
        if not status:
            return Proposal(status), learnt

        def commit() -> None:
            placement = Placement(slot, scale, sy * scale * scale, yy * scale * scale)
            kernels.lbfgs_store(self.ring, placement, s, y, border)
            self.count, self.next_slot = max(self.count, slot + 1), (slot + 1) % self.memory
            self.gamma = gamma

        return Proposal(status, commit), learnt
