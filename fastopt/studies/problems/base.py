"""What the built-in problems share: three estimators, and the mean-field Gaussian behind them.

The estimators are those of Lee, Yu and Yang, "Reparameterization Gradient for Non-differentiable
Models" (NeurIPS 2018). Each draws its ε first, so on one stream all three see the same z.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from fastopt.studies.arrays import host_copy
from fastopt_kernels.arrays import Array, ieee_silently

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)

Batched = Callable[[Any, Generator, int], Array]


def normal_density(u: Any) -> Any:
    """φ(u)."""
    return np.exp(-0.5 * u * u - HALF_LOG_2PI)


def normal_cdf(u: Any) -> Any:
    """Φ(u)."""
    from scipy.special import ndtr

    return ndtr(u)


def normal_rows(rng: Generator, k: int, size: int) -> Array:
    """k rows of ε, stored by column: NumPy is several times as fast along the long axis."""
    return np.asfortranarray(rng.standard_normal((k, size)))


class AbstractProblem(ABC):
    """An evidence lower bound to maximise, with three ways to estimate its gradient."""

    maximize = True

    def __init__(self, x0: Array) -> None:
        self._x0 = x0

    def __repr__(self) -> str:
        return f"<{type(self).__name__} problem of size {self._x0.size}>"

    @property
    def x0(self) -> Array:
        """The starting point."""
        return self._x0.copy()

    @property
    def batched_estimators(self) -> dict[str, Batched]:
        """The estimators "score", "reparam" and "boundary", each as `grad(x, rng, k)`."""
        return {"score": self._score, "reparam": self._reparam, "boundary": self._boundary}

    @property
    def estimators(self) -> dict[str, Callable[[Any, Generator], Array]]:
        """The same estimators, each as `grad(x, rng)`."""
        return {
            name: functools.partial(_one_row, batched)
            for name, batched in self.batched_estimators.items()
        }

    @abstractmethod
    def elbo(self, x: Any) -> float:
        """The exact objective."""

    @abstractmethod
    def gradient(self, x: Any) -> Array:
        """The exact gradient of `elbo`."""

    @abstractmethod
    def _score(self, x: Any, rng: Generator, k: int) -> Array: ...

    @abstractmethod
    def _reparam(self, x: Any, rng: Generator, k: int) -> Array: ...

    @abstractmethod
    def _boundary(self, x: Any, rng: Generator, k: int) -> Array: ...

    def _point(self, x: Any) -> Array:
        return host_copy("x", x, shape=self._x0.shape)


class Gaussian(NamedTuple):
    """q, with σ = softplus(ρ) and its `slope` dσ/dρ."""

    mu: Array
    sigma: Array
    slope: Array


class AbstractMeanField(AbstractProblem):
    """A problem over x = (μ₁, ρ₁, μ₂, ρ₂, …), where z = μ + softplus(ρ)·ε.

    A model gives log p(z, y), its gradient between jumps, and points on the jumps.
    """

    @abstractmethod
    def _log_joint(self, z: Array) -> Array:
        """log p for each row of z, with every normalising constant."""

    @abstractmethod
    def _log_joint_gradient(self, z: Array) -> Array:
        """∂log p/∂z for each row, with every branch held as it is."""

    @abstractmethod
    def _on_boundary(self, q: Gaussian, rng: Generator, k: int) -> tuple[Array, Array]:
        """Draw k points on the surfaces a·z + c = 0 where log p jumps.

        Returns:
            Their standardised coordinates ε′, and w·a: the surface's normal times the jump, q's
            density there and the number of surfaces. Both have shape (k, len(z)).
        """

    def _gaussian(self, x: Any) -> Gaussian:
        point = self._point(x)
        sigma = np.logaddexp(0.0, point[1::2])
        return Gaussian(point[0::2], sigma, np.exp(point[1::2] - sigma))

    @ieee_silently
    def _score(self, x: Any, rng: Generator, k: int) -> Array:
        q = self._gaussian(x)
        noise = normal_rows(rng, k, len(q.mu))
        squares = noise * noise
        log_q = -(0.5 * squares + (np.log(q.sigma) + HALF_LOG_2PI)).sum(axis=1)
        weight = (self._log_joint(q.mu + q.sigma * noise) - log_q)[:, None] / q.sigma
        return interleave(weight * noise, weight * q.slope * (squares - 1))

    @ieee_silently
    def _reparam(self, x: Any, rng: Generator, k: int) -> Array:
        q = self._gaussian(x)
        by_mu, by_sigma = self._pathwise(q, rng, k)
        return interleave(by_mu, q.slope * by_sigma)

    @ieee_silently
    def _boundary(self, x: Any, rng: Generator, k: int) -> Array:
        q = self._gaussian(x)
        by_mu, by_sigma = self._pathwise(q, rng, k)
        noise, flux = self._on_boundary(q, rng, k)
        return interleave(by_mu + flux, q.slope * (by_sigma + flux * noise))

    def _pathwise(self, q: Gaussian, rng: Generator, k: int) -> tuple[Array, Array]:
        noise = normal_rows(rng, k, len(q.mu))
        by_z = self._log_joint_gradient(q.mu + q.sigma * noise)
        return by_z, noise * by_z + 1 / q.sigma


def interleave(by_mu: Array, by_rho: Array) -> Array:
    """Arrange the last axes as (μ₁, ρ₁, μ₂, ρ₂, …)."""
    both = np.empty((*by_mu.shape[:-1], 2 * by_mu.shape[-1]), order="F")
    both[..., 0::2], both[..., 1::2] = by_mu, by_rho
    return both


def parameters(mu: Any, sigma: Any) -> Array:
    """The x at which q has these means and standard deviations."""
    return interleave(np.asarray(mu, float), np.log(np.expm1(sigma)))


def _one_row(batched: Batched, x: Any, rng: Generator) -> Array:
    return batched(x, rng, 1)[0]
