"""The smooth term f, a sum over samples."""

from abc import ABC, abstractmethod

import numpy as np

from fastopt_kernels.arrays import Array, namespace


class Loss(ABC):
    """A loss with its targets b. Its derivative at z = Ax is the kernel `loss_slope`.

    Newton's method works on the host with *scores*, which are z less a constant. They keep their
    digits where z nearly cancels against b.
    """

    curvature: float  # The largest second derivative.
    logistic: bool  # Selects the derivative in the kernels.

    def __init__(self, b: Array) -> None:
        self.b = b

    @staticmethod
    def targets(b: Array) -> Array:
        """The user's finite targets, on the host, as this loss needs them."""
        return b

    def value(self, z: Array) -> float:
        return self.cost(self.scores(z))

    @abstractmethod
    def scores(self, z: Array) -> Array: ...

    @abstractmethod
    def cost(self, scores: Array) -> float:
        """f."""

    @abstractmethod
    def slopes(self, scores: Array) -> Array:
        """f′."""

    @abstractmethod
    def curvatures(self, scores: Array) -> Array | None:
        """f″, or None if it is 1."""

    @abstractmethod
    def fenchel_gap(self, scores: Array, dual_scores: Array, share: float) -> float:
        """f(z) + f*(ν) − ⟨ν, z⟩, for z with these scores and ν = share·f′(dual_scores)."""


class Quadratic(Loss):
    """f(z) = ½‖z − b‖²."""

    curvature, logistic = 1.0, False

    def scores(self, z: Array) -> Array:
        return z - self.b

    def cost(self, scores: Array) -> float:
        return 0.5 * float((scores * scores).sum())

    def slopes(self, scores: Array) -> Array:
        return scores

    def curvatures(self, scores: Array) -> None:
        return None

    def fenchel_gap(self, scores: Array, dual_scores: Array, share: float) -> float:
        return self.cost(scores - share * dual_scores)


class Logistic(Loss):
    """f(z) = Σ log(1 + exp(−bᵢzᵢ)), with b = ±1."""

    curvature, logistic = 0.25, True

    @staticmethod
    def targets(b: Array) -> Array:
        negative = -1.0 if (b == -1).any() else 0.0
        strays = np.flatnonzero((b != 1) & (b != negative))
        if strays.size:
            raise ValueError(
                f"b[{strays[0]}] is {b[strays[0]]:g}; the logistic loss needs labels that are "
                "all -1 or 1, or all 0 or 1"
            )
        return np.where(b == 1, 1.0, -1.0)

    def scores(self, z: Array) -> Array:
        return z

    def cost(self, scores: Array) -> float:
        return float(namespace(scores).logaddexp(0.0, -self.b * scores).sum())

    def slopes(self, scores: Array) -> Array:
        return -self.b / (1 + np.exp(self.b * scores))

    def curvatures(self, scores: Array) -> Array:
        decay = np.exp(-abs(scores))
        return decay / np.square(1 + decay)

    def fenchel_gap(self, scores: Array, dual_scores: Array, share: float) -> float:
        """The relative entropy between two sets of probabilities of the wrong label."""
        from scipy.special import xlog1py, xlogy

        wrong, margins = share / (1 + np.exp(self.b * dual_scores)), self.b * scores
        entropy = xlogy(wrong, wrong) + xlog1py(1 - wrong, -wrong)
        return max(float((np.logaddexp(0.0, -margins) + wrong * margins + entropy).sum()), 0.0)


LOSSES: dict[str, type[Loss]] = {"quadratic": Quadratic, "logistic": Logistic}
