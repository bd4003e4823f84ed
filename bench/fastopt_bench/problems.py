"""Smooth test problems for `minimize`, shared by the benchmark and the tests.

The sums of squares are from Moré, Garbow and Hillstrom, "Testing Unconstrained Optimization
Software" (1981), with their standard starts. Each is written as its residuals alone: a complex
step gives the Jacobian to rounding error.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Vector = NDArray[Any]
Residuals = Callable[[Vector], ArrayLike]

_COMPLEX_STEP = 1e-100


@dataclass(frozen=True)
class Problem:
    """An objective that returns its value and gradient, with a start and its known local minima."""

    name: str
    fun: Callable[[Vector], tuple[float, Vector]]
    x0: Vector
    minima: tuple[float, ...] = ()


MORE_GARBOW_HILLSTROM: list[Problem] = []


def _sum_of_squares(x0: ArrayLike, *minima: float) -> Callable[[Residuals], None]:
    """Register residuals. They get a point in each column of `x`, and give one residual a row."""

    def register(residuals: Residuals) -> None:
        @np.errstate(all="ignore")
        def fun(x: Vector) -> tuple[float, Vector]:
            stepped = np.asarray(residuals(x[:, None] + 1j * _COMPLEX_STEP * np.eye(x.size)))
            r, jacobian = stepped[:, 0].real, stepped.imag / _COMPLEX_STEP
            return float(r @ r), 2 * r @ jacobian

        start = np.array(x0, dtype="float64")
        MORE_GARBOW_HILLSTROM.append(Problem(residuals.__name__, fun, start, minima))

    return register


def _counting(m: int) -> Vector:
    """The column 1, ..., m."""
    return np.arange(1.0, m + 1)[:, None]


@_sum_of_squares([-1.2, 1], 0)
def rosenbrock(x: Vector) -> ArrayLike:
    return [10 * (x[1] - x[0] ** 2), 1 - x[0]]


@_sum_of_squares([0.5, -2], 0, 48.9842)
def freudenstein_roth(x: Vector) -> ArrayLike:
    u, v = x
    return [u - 13 + ((5 - v) * v - 2) * v, u - 29 + ((v + 1) * v - 14) * v]


@_sum_of_squares([0, 1], 0)
def powell_badly_scaled(x: Vector) -> ArrayLike:
    return [1e4 * x[0] * x[1] - 1, np.exp(-x[0]) + np.exp(-x[1]) - 1.0001]


@_sum_of_squares([1, 1], 0)
def brown_badly_scaled(x: Vector) -> ArrayLike:
    return [x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2]


@_sum_of_squares([1, 1], 0)
def beale(x: Vector) -> ArrayLike:
    return [y - x[0] * (1 - x[1] ** i) for i, y in enumerate([1.5, 2.25, 2.625], start=1)]


@_sum_of_squares([-1, 0, 0], 0)
def helical_valley(x: Vector) -> ArrayLike:
    turns = np.arctan(x[1] / x[0]) / (2 * np.pi) + 0.5 * (x[0].real < 0)
    return [10 * (x[2] - 10 * turns), 10 * (np.sqrt(x[0] ** 2 + x[1] ** 2) - 1), x[2]]


@_sum_of_squares([0, 10, 20], 0)
def box_3d(x: Vector) -> Vector:
    t = _counting(10) / 10
    return np.asarray(np.exp(-t * x[0]) - np.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t)))


@_sum_of_squares([3, -1, 0, 1], 0)
def powell_singular(x: Vector) -> ArrayLike:
    a, b, c, d = x
    return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]


@_sum_of_squares([-3, -1, -3, -1], 0)
def wood(x: Vector) -> ArrayLike:
    a, b, c, d = x
    valleys = [10 * (b - a * a), 1 - a, 90**0.5 * (d - c * c), 1 - c]
    return [*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5]


@_sum_of_squares([25, 5, -5, -1], 85822.2)
def brown_dennis(x: Vector) -> Vector:
    t = _counting(20) / 5
    first, second = x[0] + t * x[1] - np.exp(t), x[2] + x[3] * np.sin(t) - np.cos(t)
    return np.asarray(first**2 + second**2)


@_sum_of_squares([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
def biggs_exp6(x: Vector) -> Vector:
    t = _counting(13) / 10
    model = x[2] * np.exp(-t * x[0]) - x[3] * np.exp(-t * x[1]) + x[5] * np.exp(-t * x[4])
    return np.asarray(model - (np.exp(-t) - 5 * np.exp(-10 * t) + 3 * np.exp(-4 * t)))


@_sum_of_squares(np.zeros(6), 2.28767e-3)
def watson(x: Vector) -> ArrayLike:
    powers = (_counting(29) / 29) ** np.arange(len(x))
    derivative = powers[:, :-1] @ (_counting(len(x) - 1) * x[1:])
    return [*(derivative - (powers @ x) ** 2 - 1), x[0], x[1] - x[0] ** 2 - 1]


@_sum_of_squares(np.arange(1, 11), 7.08765e-5)
def penalty_1(x: Vector) -> ArrayLike:
    return [*(1e-5**0.5 * (x - 1)), (x * x).sum(axis=0) - 0.25]


@_sum_of_squares(1 - np.arange(1, 11) / 10, 0)
def variably_dimensioned(x: Vector) -> ArrayLike:
    weighted = (_counting(len(x)) * (x - 1)).sum(axis=0)
    return [*(x - 1), weighted, weighted**2]


@_sum_of_squares(np.full(10, 0.1), 0, 2.79506e-5)
def trigonometric(x: Vector) -> Vector:
    drop = 1 - np.cos(x)
    return np.asarray(drop.sum(axis=0) + _counting(len(x)) * drop - np.sin(x))


@_sum_of_squares(np.full(30, -1), 0)
def broyden_tridiagonal(x: Vector) -> Vector:
    padded = np.pad(x, ((1, 1), (0, 0)))
    return np.asarray((3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1)


def logistic_regression(data_set: str) -> Problem:
    """Multinomial regression on one of scikit-learn's bundled data sets, such as "digits".

    The features are standardised, and the penalty is scikit-learn's default.
    """
    from scipy.special import log_softmax
    from sklearn import datasets, preprocessing

    features, labels = getattr(datasets, f"load_{data_set}")(return_X_y=True)
    features = preprocessing.add_dummy_feature(preprocessing.scale(features))
    targets = np.eye(labels.max() + 1)[labels]

    def fun(x: Vector) -> tuple[float, Vector]:
        weights = x.reshape(features.shape[1], -1)
        log_chances = log_softmax(features @ weights, axis=1)
        value = np.sum(weights[1:] ** 2) / 2 - np.sum(targets * log_chances)
        gradient = features.T @ (np.exp(log_chances) - targets)
        gradient[1:] += weights[1:]
        return float(value) / len(labels), gradient.ravel() / len(labels)

    return Problem(f"logistic_{data_set}", fun, np.zeros(features.shape[1] * targets.shape[1]))
