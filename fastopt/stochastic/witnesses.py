"""What a checkpoint keeps of the user's functions, to notice that they or their data have changed.

A function cannot be compared with that of an earlier process. Its results can, and so can the
arrays that it holds.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt._intake import is_array, on_host
from fastopt._state.fields import SavedFields
from fastopt.stochastic.drawing import Request
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.sampler import Gradient
from fastopt.stochastic.samples import Samples
from fastopt.stochastic.snapshot import FunctionSnapshot
from fastopt_kernels.arrays import Array, ieee_silently, to_host

_SAMPLES, _MOST_BYTES = 256, 1 << 22  # How many samples are vouched for, if their points fit.
_BLOCK, _MOST_ELEMENTS = 1 << 16, 1 << 27  # How much of an array is read at once, and in all.
_ROUNDINGS = 100  # How many an array may differ by, as it may be computed on another machine.


class Witness(NamedTuple):
    """Samples `start` to `stop - 1` of a step, and each function's sum of the first `summed`."""

    x: Array
    step: int
    start: int
    stop: int
    summed: int
    sums: Mapping[str, Array]


class Witnesses:
    """The latest samples of some functions, oldest first.

    Attributes:
        exact: Any exact gradient at the latest point.
    """

    def __init__(
        self, seed: int, latest: Sequence[Witness] = (), exact: Array | None = None
    ) -> None:
        self.seed, self.latest, self.exact = seed, deque(latest), exact

    def copy(self) -> Witnesses:
        return Witnesses(self.seed, self.latest, self.exact)

    @ieee_silently
    def add(
        self,
        request: Request,
        drawn: Mapping[str, Samples],
        batched: bool,
        exact: Array | None = None,
    ) -> None:
        """Take in each function's samples for a request: its first call's, if it is batched."""
        start, stop = request.cuts[:2]
        count = stop - start if batched else min(stop - start, _SAMPLES)
        sums = {
            name: to_host(each.total[:count].sum(0, np.float64)) for name, each in drawn.items()
        }
        x = np.array(to_host(request.x))
        self.latest.append(Witness(x, request.step, start, start + count, count, sums))
        self.exact = exact
        most = min(-(-_SAMPLES // count), _MOST_BYTES // (8 * len(x) * (1 + len(sums))))
        while len(self.latest) > max(most, 1):
            self.latest.popleft()

    def state_dict(self) -> dict[str, Any]:
        x, step, start, stop, summed, sums = zip(*self.latest, strict=True)
        return {
            "seed": self.seed,
            "x": np.array(x),
            "step": np.array(step),
            "start": np.array(start),
            "stop": np.array(stop),
            "summed": np.array(summed),
            "rows": {name: np.array([each[name] for each in sums]) for name in sums[0]},
            "exact": self.exact,
        }

    @classmethod
    def from_state(cls, saved: SavedFields, layout: Layout) -> Witnesses:
        """Older files hold a single witness, without the leading axis."""
        saved = saved.completed("witnesses")
        points = saved.array("x", dtype=layout.dtype).reshape(-1, layout.size)
        places = [np.ravel(saved[key]).tolist() for key in ("step", "start", "stop", "summed")]
        rows = saved.section("rows")
        columns = [rows.array(name).reshape(points.shape) for name in rows.entries]
        sums = [dict(zip(rows.entries, row, strict=True)) for row in zip(*columns, strict=True)]
        exact = None if saved["exact"] is None else saved.array("exact", shape=(layout.size,))
        latest = [Witness(*fields) for fields in zip(points, *places, sums, strict=True)]
        return cls(saved.count("seed"), latest, exact)


class Digest(NamedTuple):
    """An array's shape, and a random projection of it that only rounding may move so far."""

    shape: tuple[int, ...]
    projection: float
    tolerance: float

    def is_among(self, others: Sequence[Digest]) -> bool:
        return any(
            other.shape == self.shape and abs(other.projection - self.projection) <= self.tolerance
            for other in others
        )


def data_digests(function: Gradient, size: int) -> list[Digest]:
    """One for each array of numbers that a function holds and that is larger than x."""
    digests = []
    for value in FunctionSnapshot(function, size).shared.values():
        if is_array(type(value)) and size < math.prod(value.shape) <= _MOST_ELEMENTS:
            try:
                digests.append(_digest(on_host("data", value)))
            except (TypeError, ValueError):  # It is sparse, masked or complex, or holds text.
                continue
    return digests


@ieee_silently
def _digest(array: Array) -> Digest:
    rng = np.random.default_rng(0)  # Weights of both signs let rounding errors cancel.
    weights, projection, squares = rng.standard_normal(min(array.size, _BLOCK)), 0.0, 0.0
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    for start in range(0, array.size, _BLOCK):
        block = flat[start : start + _BLOCK].astype(np.float64, casting="same_kind")
        block = np.nan_to_num(block, nan=0.5, posinf=1.5, neginf=-1.5)
        projection += rng.uniform(1, 2) * float((weights[: len(block)] * block).sum())
        squares += float((block * block).sum())
    eps = float(np.finfo(array.dtype if array.dtype.kind == "f" else np.float64).eps)
    return Digest(array.shape, projection, _ROUNDINGS * eps * math.sqrt(squares))
