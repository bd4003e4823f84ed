"""The smooth term f, a sum over samples."""

from abc import ABC, abstractmethod

import numpy as np

from fastopt_kernels.arrays import Array, namespace


class Loss(ABC):
    """A loss with its targets b. Its derivative is the kernel `loss_slope`."""

    curvature: float  # The largest second derivative.
    logistic: bool  # Selects the derivative in the kernels.

    def __init__(self, b: Array) -> None:
        self.b = b

    @staticmethod
    def targets(b: Array) -> Array:
        """The user's finite targets, on the host, as this loss needs them."""
        return b

    @abstractmethod
    def value(self, z: Array) -> float: ...


class Quadratic(Loss):
    """f(z) = ½‖z − b‖²."""

    curvature, logistic = 1.0, False

    def value(self, z: Array) -> float:
        residual = z - self.b
        return 0.5 * float((residual * residual).sum())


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

    def value(self, z: Array) -> float:
        return float(namespace(z).logaddexp(0.0, -self.b * z).sum())


LOSSES: dict[str, type[Loss]] = {"quadratic": Quadratic, "logistic": Logistic}
