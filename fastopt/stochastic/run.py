"""What the sampling loop reports."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Variances(NamedTuple):
    """A named part's two variances, with an entry for each step."""

    mean_variance: NDArray[np.float64]
    norm_variance: NDArray[np.float64]


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """The result of `stochastic_adam`.

    Entry t - 1 of a variance belongs to step t. It describes one sample at the point from which
    that step started, and is NaN if only one sample was measured.

    Attributes:
        x: The final point, with the structure, dtype and kind of `x0`. So has each row of
            `trajectory` and `samples`: in a tree, every leaf has the leading axes.
        seed: Pass it again to repeat the run, also if it was chosen for you.
        steps: How many steps were finished.
        mean_variance: For each step, the components' variances, averaged.
        norm_variance: For each step, the variance of the samples' Euclidean norms.
        parts: For each named part, its own `mean_variance` and `norm_variance`.
        trajectory: The points that were kept, one to a row. The first is `x0` and the last is `x`.
        trajectory_steps: The step after which each of those was reached, 0 for `x0`.
        samples: With `keep_samples`, an array of shape (steps, samples, *x.shape); otherwise None.
        stopped: Whether the callback ended the run.
    """

    x: Any
    seed: int
    steps: int
    mean_variance: NDArray[np.float64]
    norm_variance: NDArray[np.float64]
    parts: dict[str, Variances]
    trajectory: Any
    trajectory_steps: NDArray[np.int64]
    samples: Any
    stopped: bool

    def __repr__(self) -> str:
        parts = f", parts={list(self.parts)}" if self.parts else ""
        return f"Run(steps={self.steps}, seed={self.seed}, x={self.x!r}{parts})"


@dataclass(frozen=True, eq=False)
class SamplingState:
    """What the callback gets after each step.

    Attributes:
        step: The step just finished, counted from 1.
        x: A copy of the point that it reached.
        mean_variance: This step's entry of `Run.mean_variance`.
        norm_variance: Likewise.
    """

    step: int
    x: Any
    mean_variance: float
    norm_variance: float
