"""What a study returns."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from fastopt.studies.inference.intervals import Interval
from fastopt.studies.report import export, plot, table
from fastopt_kernels.arrays import Array

if TYPE_CHECKING:
    from fastopt.stochastic.run import Run


class ReliabilityWarning(RuntimeWarning):
    """The samples cannot support an interval or a test as well as it claims."""


class PartVariances(NamedTuple):
    """The two variances of one named part of a gradient."""

    mean_variance: Interval
    norm_variance: Interval


class Curve(NamedTuple):
    """A quantity against steps: its mean over the replicates, and a 95% band for each point."""

    steps: Array
    value: Array
    low: Array
    high: Array


@dataclass(frozen=True, eq=False)
class Estimate:
    """What was found for one estimator.

    Every variance is that of a single sample. From `compare`, it is averaged over the steps.

    Attributes:
        mean_variance: The variance of a component, averaged over the components.
        norm_variance: The variance of the Euclidean norm. It is blind to direction.
        mean_variance_ratio: `mean_variance` over the baseline's.
        norm_variance_ratio: `norm_variance` over the baseline's.
        variance: Each component's variance, shaped like x.
        parts: The variances of each named part.
        signal_to_noise: √(‖E g‖² / E‖g − E g‖²).
        effective_samples: How many samples `mean_variance` in effect rests on.
        seconds_per_sample: The time that a sample takes, in the process that draws it.
        variance_times_seconds: `mean_variance` × `seconds_per_sample`: the variance that is left
            after averaging for one second.
        bias: The mean of estimator − reference, shaped like x. None without a reference, and for
            the reference itself.
        bias_p_value: The chance of so large a `bias` in any component, were the estimator
            unbiased. NaN where `bias` is None.
        mean: From `measure`, the samples' mean, shaped like x.
        objective: From `compare`, the objective after the last step, if this estimator drove.
        curves: From `compare`, "mean_variance", "norm_variance" and any "objective" against steps.
        runs: From `compare`, each replicate's `Run`, if this estimator drove.
    """

    mean_variance: Interval
    norm_variance: Interval
    mean_variance_ratio: Interval
    norm_variance_ratio: Interval
    variance: Any = field(repr=False)
    parts: Mapping[str, PartVariances]
    signal_to_noise: float
    effective_samples: float
    seconds_per_sample: float
    variance_times_seconds: float
    bias: Any = field(repr=False)
    bias_p_value: float
    mean: Any = field(default=None, repr=False)
    objective: Interval | None = None
    curves: Mapping[str, Curve] = field(default_factory=dict, repr=False)
    runs: Sequence[Run] = field(default=(), repr=False)


class Study(Mapping[str, Estimate]):
    """Each estimator's `Estimate`, by name. It prints as a table, in a notebook too.

    Attributes:
        settings: The seed and all else that decided the numbers.
        warnings: What was issued as a `ReliabilityWarning`.
    """

    def __init__(
        self,
        estimates: Mapping[str, Estimate],
        settings: Mapping[str, Any],
        warnings: Sequence[str],
    ) -> None:
        self._estimates = dict(estimates)
        self.settings = dict(settings)
        self.warnings = tuple(warnings)

    @property
    def seed(self) -> int:
        """The seed that repeats this study."""
        return int(self.settings["seed"])

    def __getitem__(self, name: str) -> Estimate:
        if name not in self._estimates:
            raise KeyError(f"no estimator is named {name!r}; there are {list(self)}")
        return self._estimates[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._estimates)

    def __len__(self) -> int:
        return len(self._estimates)

    def __repr__(self) -> str:
        return table.as_text(self)

    def _repr_html_(self) -> str:
        return table.as_html(self)

    def to_csv(self, path: str | os.PathLike[str] | None = None, *, table: str = "summary") -> str:
        """Return a tidy table as CSV, and write it to `path` if one is given.

        Each row has an estimator, a quantity, its value, low and high, and the settings. Text that
        a spreadsheet would run as a formula gets a leading apostrophe.

        Args:
            path: The file to write.
            table: "summary", "components" (a row for each component of x) or "curves".
        """
        return export.write(path, export.as_csv(self, table), mark_unicode=True)

    def to_json(self, path: str | os.PathLike[str] | None = None, *, table: str = "summary") -> str:
        """The rows of `to_csv` as a JSON list of objects. NaN and infinity become null."""
        return export.write(path, export.as_json(self, table))

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the objective and both variances against steps, with their bands.

        A study at one point is drawn as intervals. This needs the `plot` extra.

        Args:
            path: A file to save the picture in.

        Returns:
            The Matplotlib figure. It is not registered with pyplot.
        """
        figure = plot.draw(self)
        if path is not None:
            figure.savefig(path)
        return figure
