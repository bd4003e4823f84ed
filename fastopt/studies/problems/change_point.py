"""A Poisson rate that changes once, at an unknown time."""

import math
from importlib import resources
from typing import Any

import numpy as np
from numpy.random import Generator

from fastopt import _checks
from fastopt.studies.arrays import host_copy
from fastopt.studies.problems.base import (
    HALF_LOG_2PI,
    AbstractMeanField,
    Gaussian,
    interleave,
    normal_cdf,
    normal_density,
    parameters,
)
from fastopt_kernels.arrays import Array, ieee_silently


def coal_disasters() -> Array:
    """Yearly counts of British coal-mine explosions that killed ten or more, from 1851 to 1962.

    The data are Jarrett's (Biometrika, 1979), by way of R's `boot` package.

    Example:
        >>> from fastopt import studies
        >>> counts = studies.coal_disasters()
        >>> len(counts), int(counts.sum())
        (112, 191)
    """
    with (resources.files(__package__) / "coal_disasters.csv").open() as file:
        return np.loadtxt(file, dtype=np.int64, delimiter=",", skiprows=1, usecols=1)


class ChangePoint(AbstractMeanField):
    """Variational inference for counts whose rate changes once (Lee, Yu and Yang, 2018).

    For N counts y, with m₀ = log(mean y) − ½ log 2::

        z₁, z₂ ~ N(m₀, log 2)        z₃ ~ N(0, 1)
        y_d ~ Poisson(exp z₁) if z₃ > Φ⁻¹(d / (N + 1)), else Poisson(exp z₂)

    The parameters are x = (μ₁, ρ₁, μ₂, ρ₂, μ₃, ρ₃), for q(zᵢ) = N(μᵢ, softplus(ρᵢ)²), and `x0`
    makes q the prior. `estimators` and `batched_estimators` hold three estimators of `gradient`:

    - "score": the score function, with no baseline. It is unbiased and noisy.
    - "reparam": the reparameterisation gradient. It is biased, as it cannot see log p jump.
    - "boundary": "reparam" plus a term for one jump drawn at random. It is unbiased.

    Args:
        counts: Non-negative whole numbers, in order of time.
        stride: Only d = stride, 2·stride, … are observed. All the counts set m₀.

    Example:
        >>> from fastopt import studies
        >>> problem = studies.ChangePoint(studies.coal_disasters())
        >>> round(problem.elbo(problem.x0), 4)
        -269.7657
    """

    def __init__(self, counts: Any, *, stride: int = 1) -> None:
        from scipy.special import gammaln, ndtri

        counts = _checked_counts(counts)
        stride = _checks.count("stride", stride)
        if stride > len(counts):
            raise ValueError(f"stride must be at most the {len(counts)} counts, got {stride}")
        days = np.arange(stride, len(counts) + 1, stride)
        self._observed = counts[days - 1]
        self._thresholds = ndtri(days / (len(counts) + 1))
        self._log_factorials = float(gammaln(self._observed + 1).sum())

        # Column j describes a change after the j-th observation: what falls under each rate.
        events, periods = np.append(0.0, np.cumsum(self._observed)), np.arange(len(days) + 1.0)
        self._exposure = np.array([events, events[-1] - events, periods, periods[-1] - periods])

        log_rate = math.log(counts.mean()) - 0.5 * math.log(2)
        self._prior_mean = np.array([log_rate, log_rate, 0.0])
        self._prior_variance = np.array([math.log(2), math.log(2), 1.0])
        self._log_prior_scale = float((0.5 * np.log(self._prior_variance) + HALF_LOG_2PI).sum())
        super().__init__(parameters(self._prior_mean, np.sqrt(self._prior_variance)))

    @ieee_silently
    def elbo(self, x: Any) -> float:
        """The exact evidence lower bound."""
        q = self._gaussian(x)
        _, events, periods, rates = self._expectations(q)
        likelihood = events @ q.mu[:2] - periods @ rates - self._log_factorials
        spread = q.sigma**2 / self._prior_variance
        offset = (q.mu - self._prior_mean) ** 2 / self._prior_variance
        return float(likelihood - 0.5 * (spread + offset - 1 - np.log(spread)).sum())

    @ieee_silently
    def gradient(self, x: Any) -> Array:
        """The exact gradient of `elbo`."""
        q = self._gaussian(x)
        margins, events, periods, rates = self._expectations(q)
        jumps = self._observed * (q.mu[0] - q.mu[1]) - (rates[0] - rates[1])
        flux = jumps * normal_density(margins) / q.sigma[2]
        by_mu = (self._prior_mean - q.mu) / self._prior_variance
        by_mu[:2] += events - periods * rates
        by_mu[2] += flux.sum()
        by_sigma = 1 / q.sigma - q.sigma / self._prior_variance
        by_sigma[:2] -= periods * rates * q.sigma[:2]
        by_sigma[2] -= flux @ margins
        return interleave(by_mu, q.slope * by_sigma)

    def _expectations(self, q: Gaussian) -> tuple[Array, Array, Array, Array]:
        """Each threshold's distance below μ₃ in σ₃, and each rate's events, periods and mean."""
        margins = (q.mu[2] - self._thresholds) / q.sigma[2]
        early = normal_cdf(margins)
        early_events, early_periods = early @ self._observed, early.sum()
        events = np.array([early_events, self._exposure[0, -1] - early_events])
        periods = np.array([early_periods, len(early) - early_periods])
        return margins, events, periods, np.exp(q.mu[:2] + 0.5 * q.sigma[:2] ** 2)

    def _events_and_periods(self, z: Array) -> tuple[Array, Array]:
        """For each row of z, those under the early rate and those under the late one."""
        exposure = self._exposure.take(self._thresholds.searchsorted(z[:, 2]), axis=1)
        return exposure[:2].T, exposure[2:].T

    def _log_joint(self, z: Array) -> Array:
        (events, periods), log_rates = self._events_and_periods(z), z[:, :2]
        likelihood = events * log_rates - periods * np.exp(log_rates)
        distance = (z - self._prior_mean) ** 2 / self._prior_variance
        constant = self._log_factorials + self._log_prior_scale
        return likelihood.sum(axis=1) - 0.5 * distance.sum(axis=1) - constant

    def _log_joint_gradient(self, z: Array) -> Array:
        events, periods = self._events_and_periods(z)
        by_z = (self._prior_mean - z) / self._prior_variance
        by_z[:, :2] += events - periods * np.exp(z[:, :2])
        return by_z

    def _on_boundary(self, q: Gaussian, rng: Generator, k: int) -> tuple[Array, Array]:
        noise, flux = np.empty((k, 3), order="F"), np.zeros((k, 3), order="F")
        noise[:, :2] = rng.standard_normal((k, 2))
        day = rng.integers(len(self._thresholds), size=k)
        noise[:, 2] = (self._thresholds[day] - q.mu[2]) / q.sigma[2]
        early, late = (q.mu[:2] + q.sigma[:2] * noise[:, :2]).T
        jump = self._observed[day] * (early - late) - np.exp(early) + np.exp(late)
        flux[:, 2] = jump * normal_density(noise[:, 2]) * (len(self._thresholds) / q.sigma[2])
        return noise, flux


def _checked_counts(value: Any) -> Array:
    counts = host_copy("counts", value)
    if counts.ndim != 1 or counts.size == 0:
        raise ValueError(f"counts has shape {counts.shape}; it must be a non-empty vector")
    wrong = np.flatnonzero(~np.isfinite(counts) | (counts < 0) | (counts != np.floor(counts)))
    if wrong.size:
        raise ValueError(
            f"counts must be non-negative whole numbers; counts[{wrong[0]}] is {counts[wrong[0]]:g}"
        )
    if not counts.any():
        raise ValueError("counts are all zero; the prior is centred on the logarithm of their mean")
    return counts
