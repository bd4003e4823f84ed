"""The smooth term f, a sum over samples."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np

from fastopt_kernels.arrays import Array, namespace


class Loss(Protocol):
    """A loss with its targets b. Its derivative is the kernel `loss_slope`.

    Attributes:
        curvature: The largest second derivative.
        logistic: Selects the derivative in the kernels.
    """

    curvature: ClassVar[float]
    logistic: ClassVar[bool]
    b: Array

    def __init__(self, b: Array) -> None: ...

    @staticmethod
    def targets(b: Array) -> Array:
        """The user's finite targets, on the host, as this loss needs them."""

    def value(self, z: Array) -> float:
        """f(z)."""


@dataclass
class Quadratic:
    """f(z) = ½‖z − b‖²."""

    curvature: ClassVar[float] = 1.0
    logistic: ClassVar[bool] = False
    b: Array

    @staticmethod
    def targets(b: Array) -> Array:
        return b

    def value(self, z: Array) -> float:
        residual = z - self.b
        return 0.5 * float((residual * residual).sum())


@dataclass
class Logistic:
    """f(z) = Σ log(1 + exp(−bᵢzᵢ)), with b = ±1."""

    curvature: ClassVar[float] = 0.25
    logistic: ClassVar[bool] = True
    b: Array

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
