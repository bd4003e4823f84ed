"""Drawing the same samples from several functions, here or split among workers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, pairwise, tee
from operator import methodcaller
from time import perf_counter
from typing import Any, NamedTuple

from fastopt._workers import Pool
from fastopt.stochastic.layout import Layout
from fastopt.stochastic.sampler import Gradient, Sampler
from fastopt.stochastic.samples import Samples, all_finite
from fastopt.stochastic.statefulness import PathCopies, Probe, StateDetector
from fastopt_kernels.arrays import Array


class Request(NamedTuple):
    """Samples `cuts[0]` to `cuts[-1] - 1` of a step at x, from each of the named functions.

    A batched function is called once between each pair of cuts. One that keeps state is copied
    for each `path`, and for None it is used itself.
    """

    names: tuple[str, ...]
    seed: int
    x: Array
    step: int
    cuts: tuple[int, ...]
    path: Hashable = None


@dataclass(slots=True)
class Cost:
    """The time spent in a function: in every draw, and without each process's first."""

    seconds: float = 0.0
    samples: float = 0
    warm_seconds: float = 0.0
    warm_samples: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.seconds + other.seconds,
            self.samples + other.samples,
            self.warm_seconds + other.warm_seconds,
            self.warm_samples + other.warm_samples,
        )

    @property
    def seconds_per_sample(self) -> float:
        """First draws may import or compile, so they count only if there are no others."""
        if self.warm_samples:
            return self.warm_seconds / self.warm_samples
        return self.seconds / self.samples


class Draw(NamedTuple):
    """One function's samples for a request, and what they cost."""

    samples: Samples
    cost: Cost


Draws = dict[str, Draw]


class Drawer:
    """Answers requests in the process that holds it. As a pool's task, it takes `methodcaller`s.

    Args:
        functions: By name.
        label: Formats a name for errors.
    """

    def __init__(
        self, functions: Mapping[str, Gradient], layout: Layout, batched: bool, label: str
    ) -> None:
        self.functions, self.layout, self.batched = functions, layout, batched
        self.labels = {name: label.format(name) for name in functions}
        self._samplers: dict[tuple[str, int], Sampler] = {}
        self._copies: dict[str, PathCopies] = {}
        self._warm: set[str] = set()

    def __call__(self, call: Callable[[Drawer], Any]) -> Any:
        return call(self)

    def draw(self, request: Request) -> Draws:
        """Each function's samples, which are finite, and their cost."""
        return {name: self._timed(name, request) for name in request.names}

    def samples(self, name: str, request: Request) -> Samples:
        """One function's samples, which are neither timed nor searched for NaN."""
        _, seed, x, step, cuts, _ = request
        draw = self._sampler(name, seed).draw
        if len(cuts) == 2 and not self._copies:  # The usual step, where every microsecond shows.
            return draw(x, step, cuts[0], cuts[1], self.functions[name])
        return Samples.join([draw(x, step, *call) for call in self._calls(name, request)])

    def probe(self, request: Request) -> dict[str, Probe]:
        """On a worker: `StateDetector.on_worker` for each function."""
        return {name: self.detector(name, request).on_worker() for name in request.names}

    def isolate(self, request: Request, n_driving: int) -> None:
        """From now on, measure on copies of the functions that keep state."""
        for name in request.names:
            if snapshot := self.detector(name, request).snapshot_if_stateful():
                self._copies[name] = PathCopies(snapshot, request.seed, n_driving, self.batched)

    @property
    def has_copies(self) -> bool:
        return bool(self._copies)

    def detector(self, name: str, request: Request) -> StateDetector:
        """One that tries a function at the request's point, on the streams of two calls."""
        sampler = Sampler(self.layout, request.seed, self.batched, self.labels[name])
        rows = request.cuts[1] if self.batched else 1

        def draw(function: Gradient, stream: int) -> Array:
            start = stream * rows
            return sampler.draw(request.x, request.step, start, start + rows, function).total

        return StateDetector(self.functions[name], self.labels[name], self.layout.size, draw)

    def _timed(self, name: str, request: Request) -> Draw:
        draw, x, step = self._sampler(name, request.seed).draw, request.x, request.step
        calls = self._calls(name, request)
        began = perf_counter()
        samples = Samples.join([draw(x, step, *call) for call in calls])
        # Timed too, since on a device this is what waits for the work to finish.
        finite = all_finite(samples.total)
        spent = (perf_counter() - began, len(samples.total))
        if not finite:
            samples.require_finite(self.layout, step, request.cuts[0], self.labels[name])
        cost = Cost(*spent, *spent) if name in self._warm else Cost(*spent)
        self._warm.add(name)
        return Draw(samples, cost)

    def _calls(self, name: str, request: Request) -> list[tuple[int, int, Gradient]]:
        """The first sample, the end and the function of each part of a request."""
        if name in self._copies:
            return self._copies[name].calls(request.path, request.seed, request.step, request.cuts)
        return [(start, stop, self.functions[name]) for start, stop in pairwise(request.cuts)]

    def _sampler(self, name: str, seed: int) -> Sampler:
        if (name, seed) not in self._samplers:
            self._samplers[name, seed] = Sampler(self.layout, seed, self.batched, self.labels[name])
        return self._samplers[name, seed]


def draw_on(pool: Pool, requests: Iterable[Request], pieces: int, batched: bool) -> Iterator[Draws]:
    """Answer requests in order. Each is split into so many pieces, for workers to draw at once."""
    to_send, to_join = tee(_split(request, pieces, batched) for request in requests)
    answers = pool.map(methodcaller("draw", piece) for split in to_send for piece in split)
    for split in to_join:
        yield _joined(list(islice(answers, len(split))))


def _joined(pieces: list[Draws]) -> Draws:
    return {
        name: Draw(
            Samples.join([piece[name].samples for piece in pieces]),
            sum((piece[name].cost for piece in pieces), Cost()),
        )
        for name in pieces[0]
    }


def _split(request: Request, pieces: int, batched: bool) -> list[Request]:
    """Requests for nearly equal shares of the samples. No call of a batched function is split."""
    cuts = request.cuts
    if not batched:
        count = cuts[-1] - cuts[0]
        pieces = min(pieces, count)
        cuts = tuple(cuts[0] + count * piece // pieces for piece in range(pieces + 1))
    calls = len(cuts) - 1
    share = -(-calls // pieces)
    return [request._replace(cuts=cuts[call : call + share + 1]) for call in range(0, calls, share)]
