"""Functions that keep state between calls, such as a running baseline or a generator of their own.

Workers would each advance a copy of that state, so there such a function is refused. In one
process it drives its own path, and whatever is only measured is drawn from copies of it.
"""

import zlib
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from itertools import combinations, pairwise
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from fastopt._workers.errors import SamplingError, UnfitFunctionError
from fastopt.stochastic.sampler import Gradient
from fastopt.stochastic.samples import alike
from fastopt.stochastic.snapshot import FunctionSnapshot
from fastopt.stochastic.streams import globals_restored, reseed_globals
from fastopt_kernels.arrays import Array, to_host

# A sample with few possible values can agree with another by chance, so a probe draws many if
# they are cheap: some to see whether it varies, and then more to compare it with another probe.
_DRAWS_IF_STEADY, _MOST_DRAWS, _PROBE_SECONDS = 17, 256, 0.25
_ALWAYS_COPIED = 1 << 14  # An array no larger than this, or than x, may well be state.
_CAUSE = "keeps state between calls, such as a running baseline or a generator of its own"


@dataclass(frozen=True)
class Uncopied:
    """Marks a function that must give every sample itself, even if it keeps state."""

    function: Gradient

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)


class Probe(NamedTuple):
    """What a function gave on two streams in turn.

    Attributes:
        firsts: Each stream's first samples.
        checksums: One for every call.
        varied: Whether a later call gave other samples than the first on its stream.
    """

    firsts: Array
    checksums: list[int]
    varied: bool


def in_step(probes: Sequence[Probe]) -> bool:
    """Whether two copies of a function varied in the same way, for as long as both ran."""
    pairs = combinations([probe.checksums for probe in probes if probe.varied], 2)
    return any(one[: len(other)] == other[: len(one)] for one, other in pairs)


def unfit_for_workers(label: str) -> UnfitFunctionError:
    return UnfitFunctionError(
        f"{label} {_CAUSE}. Each worker would advance its own copy of that, and the result would "
        "be wrong. Draw from the rng argument alone, or use workers=1"
    )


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

    def on_worker(self) -> Probe:
        """Refuse a function whose copies vary in step. State in a module takes two workers."""
        probe = self._probe(self._function, seed_globals=False)
        if probe.varied:
            snapshot, copies = self._snapshot(self._function), []
            with suppress(Exception):  # What cannot be copied, or run again, shows nothing.
                copies = [self._probe(snapshot.copy()), self._probe(snapshot.copy())]
            if in_step(copies):
                raise unfit_for_workers(self._label)
        return probe

    def firsts_here(self) -> Array | None:
        """What a worker's `Probe.firsts` should be. None if the function only runs on workers."""
        snapshot = self._snapshot(self._function)
        with suppress(Exception):
            function = self._function if snapshot.error else snapshot.copy()
            return self._probe(function, draws_if_steady=2).firsts
        return None

    def snapshot_if_stateful(self) -> FunctionSnapshot | None:
        """What to make copies from, if the function needs any. A copy is called to find out."""
        if isinstance(self._function, Uncopied):
            return None
        snapshot = self._snapshot(self._function)
        try:
            probe = self._probe_copy(snapshot)
            if not probe.varied:
                return None
            if in_step([probe, self._probe_copy(snapshot)]) or not self._shares_state(snapshot):
                return snapshot
            obstacle = "it lies in a module, a class, a large array or a view"
        except Exception as error:
            obstacle = str(error)
        if not self._probe(self._function).varied:
            return None
        raise UnfitFunctionError(
            f"{self._label} {_CAUSE}, so the samples that are only measured would alter its path. "
            f"That state cannot be copied ({obstacle}). Draw from the rng argument alone, and keep "
            "a baseline in an attribute or a closure"
        )

    def _snapshot(self, function: Gradient) -> FunctionSnapshot:
        return FunctionSnapshot(function, self._largest)

    def _shares_state(self, snapshot: FunctionSnapshot) -> bool:
        """Whether calling a copy changes anything that the function itself can reach."""
        from fastopt._workers.pickling import pickled_with_modules

        before = zlib.crc32(pickled_with_modules(self._function)[0])
        self._probe(snapshot.copy())
        return zlib.crc32(pickled_with_modules(self._function)[0]) != before

    def _probe_copy(self, snapshot: FunctionSnapshot) -> Probe:
        copy = snapshot.copy()
        before = self._snapshot(copy).pickled
        probe = self._probe(copy)
        if probe.varied or self._snapshot(copy).pickled == before:
            return probe
        # What it has written may be a buffer or a log, or a count that takes effect later.
        return self._probe(snapshot.copy(), draws_if_steady=_MOST_DRAWS)

    def _probe(
        self, function: Gradient, seed_globals: bool = True, draws_if_steady: int = _DRAWS_IF_STEADY
    ) -> Probe:
        """With `seed_globals`, the global generators follow the stream too."""
        firsts: list[Array] = []
        checksums: list[int] = []
        varied, deadline = False, 0.0
        with globals_restored() if seed_globals else nullcontext():
            while len(checksums) < (_MOST_DRAWS if varied else draws_if_steady):
                stream = len(checksums) % 2
                if seed_globals:
                    reseed_globals(np.full(10, stream, np.uint32))
                try:
                    rows = to_host(self._draw(function, stream))
                except SamplingError:
                    if not varied:
                        raise
                    break  # Its data may have run out.
                checksums.append(zlib.crc32(rows))
                if len(firsts) < 2:
                    firsts.append(rows)
                    deadline = monotonic() + _PROBE_SECONDS
                    continue
                varied |= checksums[-1] != checksums[stream] and not alike(rows, firsts[stream])
                if monotonic() > deadline:
                    break
        return Probe(np.array(firsts), checksums, varied)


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
