"""The latest samples, which a checkpoint keeps so that a resumed run can draw them again."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt.stochastic.drawing import Request
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.samples import Samples
from fastopt_kernels.arrays import Array, ieee_silently, to_host

_SAMPLES, _MOST_BYTES = 256, 1 << 22  # How many samples are vouched for, if their points fit.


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
        self.exact = to_host(exact)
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
