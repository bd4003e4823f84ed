"""What drawing hands to inference."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastopt.stochastic.samples import Samples
from fastopt_kernels.arrays import Array, to_host


@dataclass(frozen=True)
class Cost:
    """The time spent in an estimator: in every draw, and without each process's first."""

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


class Batch(NamedTuple):
    """One estimator's samples at one point, which are all finite, and what they cost.

    Attributes:
        calls: The rows in each call of a batched estimator. Rows of one call may be dependent.
        step_means: If batched, a row for each of some independent means of a step's samples. From
            `measure`, they are the means of the calls, but for a last one that was cut short.
    """

    samples: Samples
    cost: Cost
    calls: tuple[int, ...] = ()
    step_means: Array | None = None

    def on_host(self, count: int | None = None) -> Batch:
        """The first so many samples, as float64 NumPy arrays."""

        def converted(rows: Array) -> Array:
            return to_host(rows[:count]).astype(np.float64, copy=False)

        parts = {name: converted(rows) for name, rows in self.samples.parts.items()}
        return self._replace(samples=Samples(converted(self.samples.total), parts))
