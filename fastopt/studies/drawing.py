"""Drawing the same samples from several estimators, and timing each where it runs."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from time import perf_counter
from typing import NamedTuple

from fastopt.stochastic.parallel import RepeatWatch
from fastopt.stochastic.sampler import Sampler
from fastopt.stochastic.samples import Samples
from fastopt.studies.batch import Batch, Cost
from fastopt.studies.plan import Plan
from fastopt_kernels.arrays import Array


class Request(NamedTuple):
    """Samples `cuts[0]` to `cuts[-1] - 1` of a step at x, from each of the named estimators.

    A batched estimator is called once between each pair of cuts.
    """

    names: tuple[str, ...]
    seed: int
    x: Array
    step: int
    cuts: tuple[int, ...]


Batches = dict[str, Batch]


class Drawer:
    """Answers requests in the process that holds it."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._samplers: dict[tuple[str, int], Sampler] = {}
        self._warm: set[str] = set()

    def __call__(self, request: Request) -> Batches:
        return {name: self._draw(name, request) for name in request.names}

    def _draw(self, name: str, request: Request) -> Batch:
        plan, (_, seed, x, step, cuts) = self._plan, request
        label = f"estimator {name!r}"
        if (name, seed) not in self._samplers:
            grad = plan.estimators[name]
            self._samplers[name, seed] = Sampler(grad, plan.space, seed, plan.batched, label)
        sampler = self._samplers[name, seed]

        began = perf_counter()
        samples = Samples.join([sampler.draw(x, step, *span) for span in pairwise(cuts)])
        # Timed too, since on a device this is what waits for the work to finish.
        finite = bool(plan.space.xp.isfinite(samples.total).all())
        cost = (perf_counter() - began, len(samples.total))
        if not finite:
            samples.require_finite(step, cuts[0], label)
        batch = Batch(samples, Cost(*cost, *cost) if name in self._warm else Cost(*cost))
        self._warm.add(name)
        return batch


def join(pieces: Sequence[Batches]) -> Batches:
    """The answers to requests for consecutive samples, as one."""
    return {
        name: Batch(
            Samples.join([piece[name].samples for piece in pieces]),
            sum((piece[name].cost for piece in pieces), Cost()),
        )
        for name in pieces[0]
    }


def watch_for_repeats(watch: RepeatWatch, pieces: Sequence[Batches]) -> None:
    """Show the watch what different workers drew, but for estimators that are plainly exact."""
    for name in pieces[0]:
        chunks = [piece[name].samples for piece in pieces]
        if (chunks[0].total != chunks[0].total[0]).any():
            watch.see(chunks)
