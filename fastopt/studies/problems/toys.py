"""Two small problems with a single jump, for which the variances have closed forms too."""

from typing import Any

import numpy as np
from numpy.random import Generator

from fastopt.studies.problems.base import (
    HALF_LOG_2PI,
    AbstractMeanField,
    AbstractProblem,
    Gaussian,
    interleave,
    normal_cdf,
    normal_density,
    parameters,
)
from fastopt_kernels.arrays import Array, ieee_silently

_JUMP = -10.5  # log N(0; 5, 1) − log N(0; −2, 1)
_BELOW_JUMP = -2 - HALF_LOG_2PI  # log N(0; −2, 1)


class OneJump(AbstractProblem):
    """One latent variable and one jump: the smallest case where "reparam" is biased.

    z ~ N(0, 1), and the observation 0 comes from N(5, 1) if z > 0, else from N(−2, 1). The only
    parameter is the mean of q = N(x, 1). The gradient is −x − 10.5·φ(x), which vanishes at
    −1.4545, but "reparam" averages −x and so settles at 0. "reparam" and "boundary" both have
    variance 1. The attributes are those of `ChangePoint`.

    Example:
        >>> from fastopt import studies
        >>> studies.OneJump().gradient([0.0]).round(4)
        array([-4.1889])
    """

    def __init__(self) -> None:
        super().__init__(np.ones(1))

    @ieee_silently
    def elbo(self, x: Any) -> float:
        """The exact evidence lower bound."""
        (mu,) = self._point(x)
        return float(-0.5 * mu**2 + _BELOW_JUMP + _JUMP * normal_cdf(mu))

    @ieee_silently
    def gradient(self, x: Any) -> Array:
        """The exact gradient of `elbo`."""
        mu = self._point(x)
        return _JUMP * normal_density(mu) - mu

    @ieee_silently
    def _score(self, x: Any, rng: Generator, k: int) -> Array:
        noise = rng.standard_normal((k, 1))
        z = self._point(x) + noise
        return (0.5 * (noise**2 - z**2) + _BELOW_JUMP + _JUMP * (z > 0)) * noise

    @ieee_silently
    def _reparam(self, x: Any, rng: Generator, k: int) -> Array:
        return -(self._point(x) + rng.standard_normal((k, 1)))

    @ieee_silently
    def _boundary(self, x: Any, rng: Generator, k: int) -> Array:
        return self._reparam(x, rng, k) + _JUMP * normal_density(self._point(x))


class ObliqueJump(AbstractMeanField):
    """Two latent variables, and a jump across a line that is parallel to neither axis.

    log p = log φ(z₁) + log φ(z₂) − 10.5·[z₁ − 2z₂ + 0.5 > 0]. The parameters are
    x = (μ₁, ρ₁, μ₂, ρ₂), and `x0` has μ = (0.3, −0.2) and σ = (0.8, 0.5). The attributes are those
    of `ChangePoint`.

    Example:
        >>> from fastopt import studies
        >>> problem = studies.ObliqueJump()
        >>> problem.gradient(problem.x0).round(4)
        array([-2.4087,  0.9275,  4.4174,  1.8044])
    """

    _normal = np.array([1.0, -2.0])
    _offset = 0.5

    def __init__(self) -> None:
        super().__init__(parameters([0.3, -0.2], [0.8, 0.5]))

    @ieee_silently
    def elbo(self, x: Any) -> float:
        """The exact evidence lower bound."""
        q = self._gaussian(x)
        divergence = (0.5 * (q.mu**2 + q.sigma**2 - 1) - np.log(q.sigma)).sum()
        return float(_JUMP * normal_cdf(self._margin(q)[0]) - divergence)

    @ieee_silently
    def gradient(self, x: Any) -> Array:
        """The exact gradient of `elbo`."""
        q = self._gaussian(x)
        margin, spread = self._margin(q)
        flux = _JUMP * normal_density(margin) * self._normal / spread
        by_sigma = 1 / q.sigma - q.sigma - flux * margin * self._normal * q.sigma / spread
        return interleave(flux - q.mu, q.slope * by_sigma)

    def _margin(self, q: Gaussian) -> tuple[float, float]:
        """The mean of a·z + c in units of its standard deviation, and that deviation."""
        spread = float(np.linalg.norm(self._normal * q.sigma))
        return float(self._normal @ q.mu + self._offset) / spread, spread

    def _log_joint(self, z: Array) -> Array:
        beyond = z @ self._normal + self._offset > 0
        return -(0.5 * z**2 + HALF_LOG_2PI).sum(axis=1) + _JUMP * beyond

    def _log_joint_gradient(self, z: Array) -> Array:
        return -z

    def _on_boundary(self, q: Gaussian, rng: Generator, k: int) -> tuple[Array, Array]:
        free = rng.standard_normal(k)
        solved = -(self._normal[0] * (q.mu[0] + q.sigma[0] * free) + self._offset) / self._normal[1]
        noise = np.column_stack([free, (solved - q.mu[1]) / q.sigma[1]])
        weight = _JUMP * normal_density(noise[:, 1]) / (q.sigma[1] * abs(self._normal[1]))
        return noise, weight[:, None] * self._normal
