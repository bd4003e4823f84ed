"""Drawing each step's samples on a pool of workers."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from fastopt._workers import open_pool
from fastopt.stochastic.sampler import Sampler
from fastopt.stochastic.samples import Samples
from fastopt.stochastic.settings import Settings
from fastopt_kernels.arrays import Array

Draw = Callable[[Array, int], Samples]
"""Gives all the samples of a step, from its flat starting point and its number."""


@contextmanager
def drawing(sampler: Sampler, settings: Settings, workers: Any) -> Iterator[Draw]:
    """Yield the function that draws a step's samples. Its workers last as long as the block."""
    count = settings.n_draws
    if isinstance(workers, int) and min(workers, count) == 1:
        yield lambda x, step: sampler.draw_step(x, step, settings)
        return
    watch = RepeatWatch()
    with open_pool(workers, partial(_draw_chunk, sampler), most=count) as pool:

        def draw(x: Array, step: int) -> Samples:
            shares = min(pool.size, count)
            cuts = [count * share // shares for share in range(shares + 1)]
            chunks = list(pool.map((x, step, start, stop) for start, stop in pairwise(cuts)))
            watch.see(chunks)
            return Samples.join(chunks)

        yield draw


def _draw_chunk(sampler: Sampler, message: tuple[Array, int, int, int]) -> Samples:
    return sampler.draw(*message)


class RepeatWatch:
    """Warns, once, if workers give the same samples, as copies of a captured Generator do."""

    def __init__(self) -> None:
        self._warned = False

    def see(self, chunks: Sequence[Samples]) -> None:
        """Look at chunks that were drawn at one point, by different workers."""
        if self._warned:
            return
        for one, other in pairwise(chunk.total for chunk in chunks):
            if np.array_equal(one[: len(other)], other[: len(one)]):
                self._warned = True
                warnings.warn(
                    "different workers returned identical samples. If the gradient function draws "
                    "from a generator that it has captured, each worker has a copy of it, and the "
                    "variances are wrong: draw from the rng argument instead. Ignore this if the "
                    "gradient is exact, or takes only a few values.",
                    RuntimeWarning,
                    stacklevel=2,
                )
                return
