"""A study's figures, as inference makes them and reports read them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fastopt import _checks
from fastopt.stochastic.run import Run
from fastopt.studies.intervals import UNKNOWN, Curve, Interval, LeafVariances, PartVariances

BIASED_BELOW = 0.01


@dataclass(frozen=True, eq=False)
class Estimate:
    """What was found for one estimator.

    Every variance but `step_variance` is that of a single sample. From `compare` and
    `Tracker`, each is averaged over the steps, and a ratio divides two such averages.

    Attributes:
        mean_variance: The variance of a component, averaged over the components.
        norm_variance: The variance of the Euclidean norm. It is blind to direction.
        mean_variance_ratio: `mean_variance` over the baseline's.
        norm_variance_ratio: `norm_variance` over the baseline's.
        step_variance: If batched, `mean_variance` for the mean of a step's samples, or in `measure`
            of a call's. It is measured, so it holds for rows that depend on each other.
        step_variance_ratio: `step_variance` over the baseline's.
        variance: Each component's variance, shaped like x.
        parts: The variances of each named part.
        leaves: If x is a tree, each leaf's `mean_variance` and `size`, by its dotted name.
        noise_scale: E‖g − E g‖² / ‖E g‖²: how many samples must be averaged for the noise to be
            as large as the signal (McCandlish et al., 2018). Its `high` may be infinite.
        signal_to_noise: √(‖E g‖² / E‖g − E g‖²).
        effective_samples: How many samples `mean_variance` in effect rests on.
        seconds_per_sample: The time that a sample takes, in the process that draws it.
        variance_times_seconds: `mean_variance` × `seconds_per_sample`: the variance that is left
            after averaging for one second.
        bias: The mean of estimator − reference, shaped like x. None without a reference, and for
            the reference itself.
        relative_bias: ‖E g − reference‖ / ‖reference‖, with the sampling noise taken out, which
            in many dimensions is most of the length of `bias`. None where that is.
        squared_bias: (E g − reference)², averaged over the components, likewise without the noise.
            Zero for the reference itself, and None without one.
        bias_p_value: The chance of so large a `bias`, in any component or in length, were the
            estimator unbiased and its samples typical of it. NaN where `bias` is None.
        bias_doubt: Why `bias_verdict` is "inconclusive", if it is.
        mean: From `measure`, the samples' mean, shaped like x.
        objective: From `compare`, the objective after the last step, if this estimator drove.
        curves: "mean_variance" and "norm_variance" against steps. `compare` adds any "objective",
            and `Tracker` adds "noise_scale" and any "relative_bias".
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
    bias_doubt: str | None = None
    step_variance: Interval | None = None
    step_variance_ratio: Interval | None = None
    mean: Any = field(default=None, repr=False)
    objective: Interval | None = None
    curves: Mapping[str, Curve] = field(default_factory=dict, repr=False)
    runs: Sequence[Run] = field(default=(), repr=False)
    leaves: Mapping[str, LeafVariances] = field(default_factory=dict, repr=False)
    noise_scale: Interval = UNKNOWN
    relative_bias: Interval | None = None
    squared_bias: Interval | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"leaves": {}} | state)  # The first release's pickles have none.

    def mean_squared_error(self, n: int = 1) -> Interval | None:
        """That of a component of the mean of n independent samples, averaged over the components.

        It is `squared_bias` + `mean_variance` / n, and None without a reference.
        """
        noise = self.mean_variance.times(1 / _checks.count("n", n))
        if self.squared_bias is None:
            return None
        return Interval(*(sum(ends) for ends in zip(self.squared_bias, noise, strict=True)))

    @property
    def bias_verdict(self) -> Literal["biased", "none found", "inconclusive"] | None:
        """The bias test's outcome, or None where `bias` is.

        It is "biased" if the samples' mean is off, at p < 0.01. That holds for the draws that
        are common enough to be seen: n samples can miss all those rarer than about 5 in n, and
        large enough ones would make up for any bias. It is "inconclusive" if the mean is off, but
        the samples hint at such draws, or rounding could be the cause.
        """
        if self.bias is None:
            return None
        if self.bias_p_value < BIASED_BELOW:
            return "biased"
        return "inconclusive" if self.bias_doubt else "none found"


class StudyFigures(Mapping[str, Estimate]):
    """A `Study` without its reports."""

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
