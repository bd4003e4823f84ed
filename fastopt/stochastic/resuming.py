"""Noticing that the user's functions, or their data, have changed since a checkpoint was saved.

A function cannot be compared with that of an earlier process. Its results can, and so can the
arrays that it holds.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from fastopt._intake import is_array, on_host
from fastopt._state.checkpoint import Checkpoint
from fastopt._state.fields import SavedFields
from fastopt._workers import Pool
from fastopt.stochastic.drawing import Drawer, Request, draw_on
from fastopt.stochastic.samples import alike
from fastopt.stochastic.snapshot import FunctionSnapshot
from fastopt.stochastic.witnesses import Witness, Witnesses
from fastopt_kernels.arrays import Array, ieee_silently, to_host

# Once so many of a slow function's samples agree with the checkpoint, the time decides.
_FEWEST_CHECKED, _CHECKING_SECONDS = 64, 5.0
_BLOCK, _MOST_ELEMENTS = 1 << 16, 1 << 27  # How much of an array is read at once, and in all.
_ROUNDINGS = 100  # How many an array may differ by, as it may be computed on another machine.


class ResumeCheck:
    """Holds a drawer's functions to a checkpoint."""

    def __init__(self, drawer: Drawer, checkpoint: Checkpoint, warning: type[Warning]) -> None:
        self._drawer, self._checkpoint, self._warning = drawer, checkpoint, warning
        self._digests = _digests(drawer) if checkpoint.path else {}

    def saved_data(self) -> dict[str, list[tuple[Any, ...]]]:
        """The digests of those arrays that the functions have held unchanged all along."""
        self.forget_buffers()
        return {
            name: [(each.shape, each.projection, each.tolerance) for each in digests]
            for name, digests in self._digests.items()
        }

    def forget_buffers(self, pool: Pool | None = None) -> None:
        """An array that a function has written, here or on a pool's worker, is no data."""
        if any(self._digests.values()):
            now = _digests(self._drawer) if pool is None else next(pool.map([_digests]))
            for name, digests in self._digests.items():
                digests[:] = [digest for digest in digests if digest.is_among(now[name])]

    def check_data(self, saved: SavedFields) -> None:
        """Refuse a function in which an array of `saved_data` has given way to another like it."""
        for name, digests in saved["data"].items():
            now = self._digests.get(name, [])
            for digest in (_Digest(*fields) for fields in digests):
                if digest.shape in [each.shape for each in now] and not digest.is_among(now):
                    raise self._checkpoint.refusal(
                        f"{self._drawer.labels[name]} holds an array of shape {digest.shape} whose "
                        "data have changed (if it does not use that array, take it out)"
                    )

    def check_samples(self, pool: Pool, witnesses: Witnesses) -> None:
        """Draw the witnesses' samples again, newest first."""
        for name in witnesses.latest[-1].sums if witnesses.latest else ():
            checked, deadline = 0, monotonic() + _CHECKING_SECONDS
            for witness in reversed(witnesses.latest):
                draw = partial(self._draw_again, pool, name, witnesses.seed, witness)
                if not self.check_result(self._drawer.labels[name], witness.sums[name], draw):
                    break
                checked += witness.summed
                if checked >= _FEWEST_CHECKED and monotonic() > deadline:
                    break

    def check_result(self, label: str, saved: Any, compute: Callable[[], Any]) -> bool:
        """Refuse a function whose results no longer add up to what was saved.

        Returns False, with a warning, if it never repeats a result and so cannot be judged.
        """
        dtype = self._drawer.layout.dtype
        now = np.reshape(compute(), (-1, np.size(saved)))
        if alike(now, saved, dtype, summed=True):
            return True
        if alike(np.reshape(compute(), now.shape), now, dtype):
            raise self._checkpoint.refusal(
                f"{label} now gives other results, so it or its data have changed"
            )
        warnings.warn(
            f"{label} does not repeat its own results, so it cannot be checked against the "
            "checkpoint, and the resumed run will differ from an unbroken one",
            self._warning,
            stacklevel=2,
        )
        return False

    def _draw_again(self, pool: Pool, name: str, seed: int, witness: Witness) -> Array:
        x, cuts = self._drawer.layout.xp.asarray(witness.x), (witness.start, witness.stop)
        request = Request((name,), seed, x, witness.step, cuts, path="witness")
        (draws,) = draw_on(pool, [request], pool.size, self._drawer.batched)
        return to_host(draws[name].samples.total[: witness.summed])


class _Digest(NamedTuple):
    """An array's shape, and a random projection of it that only rounding may move so far."""

    shape: tuple[int, ...]
    projection: float
    tolerance: float

    def is_among(self, others: Sequence[_Digest]) -> bool:
        return any(
            other.shape == self.shape and abs(other.projection - self.projection) <= self.tolerance
            for other in others
        )


def _digests(drawer: Drawer) -> dict[str, list[_Digest]]:
    """By function, one for each array of numbers that it holds and that is larger than x."""
    size = drawer.layout.size
    digests: dict[str, list[_Digest]] = {name: [] for name in drawer.functions}
    for name, function in drawer.functions.items():
        for value in FunctionSnapshot(function, size).shared.values():
            if is_array(type(value)) and size < math.prod(value.shape) <= _MOST_ELEMENTS:
                with suppress(TypeError, ValueError):  # It is sparse, masked, complex or text.
                    digests[name].append(_digest(on_host("data", value)))
    return digests


@ieee_silently
def _digest(array: Array) -> _Digest:
    rng = np.random.default_rng(0)  # Weights of both signs let rounding errors cancel.
    weights, projection, squares = rng.standard_normal(min(array.size, _BLOCK)), 0.0, 0.0
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float64, casting="same_kind")
        block = np.nan_to_num(block, nan=0.5, posinf=1.5, neginf=-1.5)
        projection += rng.uniform(1, 2) * float((weights[: len(block)] * block).sum())
        squares += float((block * block).sum())
    eps = float(np.finfo(array.dtype if array.dtype.kind == "f" else np.float64).eps)
    return _Digest(array.shape, projection, _ROUNDINGS * eps * math.sqrt(squares))
