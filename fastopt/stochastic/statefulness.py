"""Functions that keep state between calls, such as a running baseline or a generator of their own.

Workers would each advance a copy of that state, so there such a function is refused. In one
process it drives its own path, and whatever is only measured is drawn from copies of it.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import combinations, pairwise
from time import monotonic
from typing import Any

import numpy as np

from fastopt._workers.errors import StatefulFunctionError
from fastopt.stochastic.sampler import Gradient
from fastopt.stochastic.samples import alike
from fastopt.stochastic.snapshot import FunctionSnapshot
from fastopt.stochastic.streams import globals_seeded
from fastopt_kernels.arrays import Array, to_host

# A sample with few possible values can agree with another by chance, so a probe draws many if
# they are cheap: some to see whether it varies, and then more to compare it with another probe.
_DRAWS_IF_STEADY, _DRAWS_IF_VARYING, _PROBE_SECONDS = 16, 256, 0.25
_ALWAYS_COPIED = 1 << 14  # An array no larger than this, or than x, may well be state.
_CAUSE = "keeps state between calls, such as a running baseline or a generator of its own"


@dataclass(frozen=True)
class Uncopied:
    """Marks a function that must give every sample itself, even if it keeps state."""

    function: Gradient

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class StateDetector:
    """Tells a function that keeps state from one that draws fresh entropy.

    Neither gives the same sample twice from one stream, but copies of the first vary in step.

    Args:
        size: That of x.
        draw: Gives a function's samples on stream 0 or 1.
    """

    def __init__(
        self, function: Gradient, label: str, size: int, draw: Callable[[Gradient, int], Array]
    ) -> None:
        self._function, self._label, self._draw = function, label, draw
        self._largest = max(size, _ALWAYS_COPIED)
        self._first_on_worker: Array | None = None

    def on_worker(self) -> list[int]:
        """Refuse a function that keeps state. Returns its checksums, to compare between workers.

        A later call also finds state that changes too seldom to show at once.
        """
        draws = self._alternate(self._function, pinned=False)
        first, _ = next(draws)
        if checksums := _checksums_if_varying(draws):
            if self._copies_vary_in_step(FunctionSnapshot(self._function, self._largest)):
                raise unfit_for_workers(self._label)
        elif self._first_on_worker is None:
            self._first_on_worker = first
        elif not alike(first, self._first_on_worker):
            raise unfit_for_workers(self._label)
        return checksums

    def snapshot_if_stateful(self) -> FunctionSnapshot | None:
        """What to make copies from, if the function needs any. A copy is called to find out."""
        from fastopt._workers.pickling import pickled_with_modules

        if isinstance(self._function, Uncopied):
            return None
        snapshot = FunctionSnapshot(self._function, self._largest)
        try:
            if not self._copy_varies(snapshot):
                return None
            if self._copies_vary_in_step(snapshot):
                return snapshot
            # Either it draws fresh entropy, or its copies share state with it.
            before = zlib.crc32(pickled_with_modules(self._function)[0])
            self._varies(snapshot.copy())
            if zlib.crc32(pickled_with_modules(self._function)[0]) == before:
                return snapshot
            obstacle = "it lies in a module, a class, a large array or a view"
        except Exception as error:
            obstacle = str(error)
        if not self._varies(self._function):
            return None
        raise StatefulFunctionError(
            f"{self._label} {_CAUSE}, so the samples that are only measured would alter its path. "
            f"That state cannot be copied ({obstacle}). Draw from the rng argument alone, and keep "
            "a baseline in an attribute or a closure"
        )

    def _copies_vary_in_step(self, snapshot: FunctionSnapshot) -> bool:
        with suppress(Exception):  # What cannot be copied, or run so often, shows nothing.
            return in_step(
                [_checksums_if_varying(self._alternate(snapshot.copy())) for _ in (1, 2)]
            )
        return False

    def _copy_varies(self, snapshot: FunctionSnapshot) -> bool:
        copy = snapshot.copy()
        before = FunctionSnapshot(copy, self._largest).pickled
        if self._varies(copy):
            return True
        # What it has written may be a buffer or a log, or a count that takes effect later.
        written = FunctionSnapshot(copy, self._largest).pickled != before
        return written and self._varies(copy, steady_draws=_DRAWS_IF_VARYING)

    def _varies(self, function: Gradient, steady_draws: int = _DRAWS_IF_STEADY) -> bool:
        return any(varies for _, varies in self._alternate(function, steady_draws=steady_draws))

    def _alternate(
        self, function: Gradient, *, pinned: bool = True, steady_draws: int = _DRAWS_IF_STEADY
    ) -> Iterator[tuple[Array, bool]]:
        """Yield samples from two streams in turn, and whether either has varied so far.

        If `pinned`, the global generators follow the stream too, and are left as they were.
        """
        firsts: list[Array] = []
        varies, deadline = False, 0.0
        for turn in range(_DRAWS_IF_VARYING):
            stream = turn % 2
            with globals_seeded(np.full(10, stream, np.uint32)) if pinned else nullcontext():
                rows = to_host(self._draw(function, stream))
            if turn < 2:
                firsts.append(rows)
                deadline = monotonic() + _PROBE_SECONDS
            varies = varies or not alike(rows, firsts[stream])
            yield rows, varies
            if monotonic() > deadline or (turn == steady_draws and not varies):
                return


def _checksums_if_varying(draws: Iterator[tuple[Array, bool]]) -> list[int]:
    checksums, varies = zip(*((zlib.crc32(rows), so_far) for rows, so_far in draws), strict=True)
    return list(checksums) if varies[-1] else []


def in_step(checksums: Sequence[list[int]]) -> bool:
    """Whether two copies of a function varied in the same way, for as long as both ran."""
    pairs = combinations(filter(None, checksums), 2)
    return any(one[: len(other)] == other[: len(one)] for one, other in pairs)


def unfit_for_workers(label: str) -> StatefulFunctionError:
    return StatefulFunctionError(
        f"{label} {_CAUSE}. Each worker would advance its own copy of that, and the result would "
        "be wrong. Draw from the rng argument alone, or use workers=1"
    )


class PathCopies:
    """Gives each path its own copy of a function, which only the samples that drive it advance.

    Args:
        seed: A path with this seed gets an exact copy. On others, its generators start afresh.
        n_driving: How many of a step's samples drive it.
    """

    def __init__(self, start: FunctionSnapshot, seed: int, n_driving: int, batched: bool) -> None:
        self._start, self._seed, self._n_driving, self._batched = start, seed, n_driving, batched
        self._by_path: dict[Hashable, Gradient] = {None: start.function}

    def calls(
        self, path: Hashable, seed: int, step: int, cuts: tuple[int, ...]
    ) -> list[tuple[int, int, Gradient]]:
        """A step's parts. Each beyond the driving samples meets the state that those did."""
        if path not in self._by_path:
            self._by_path[path] = self._start.copy(None if seed == self._seed else [seed])
        function, driving = self._by_path[path], self._n_driving
        if not self._batched:
            cuts = (*range(0, cuts[-1], driving), cuts[-1])
        now = FunctionSnapshot(function, self._start.largest) if cuts[-1] > driving else self._start
        return [
            (start, stop, function if start < driving else now.copy([seed, step, start]))
            for start, stop in pairwise(cuts)
        ]
