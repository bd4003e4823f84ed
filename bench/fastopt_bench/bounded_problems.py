"""Smooth test problems in a box, shared by the benchmark and the tests.

The torsion and journal bearing problems are from Averick, Carter and Moré, "The MINPACK-2 Test
Problem Collection", discretised here by five-point differences.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastopt_bench.problems import MORE_GARBOW_HILLSTROM, Problem, Vector, logistic_regression


@dataclass(frozen=True)
class BoundedProblem:
    """An objective that returns its value and gradient, with a start and a box."""

    name: str
    fun: Any
    x0: Vector
    lower: ArrayLike = -np.inf
    upper: ArrayLike = np.inf

    def projected_gradient_size(self, x: Vector) -> float:
        """What `gtol` limits, from a new call of the objective."""
        return float(abs(np.clip(-self.fun(x)[1], self.lower - x, self.upper - x)).max())


def bounded_problems() -> Iterator[BoundedProblem]:
    """Every problem, the quickest first. Those on real data need scikit-learn."""
    yield from more_garbow_hillstrom_in_boxes()
    yield from (chained_rosenbrock(25), entropy(200), degenerate_quadratic(100))
    yield from (torsion(30, 5), torsion(50, 20), journal_bearing(30, 0.1), journal_bearing(30, 0.5))
    yield from (obstacle(40, ceiling=False), obstacle(40, ceiling=True))
    yield from (random_least_squares(300, 100), random_least_squares(60, 120), deblurring(200))
    yield from (
        diabetes_least_squares(),
        digit_mixture(),
        digits_factorisation(),
        gaussian_process(),
    )
    for data_set, lower, upper in (("wine", 0, np.inf), ("breast_cancer", -0.5, 0.5)):
        yield _boxed(logistic_regression(data_set), lower, upper)


def _boxed(problem: Problem, lower: ArrayLike, upper: ArrayLike) -> BoundedProblem:
    return BoundedProblem(problem.name, problem.fun, problem.x0, lower, upper)


def more_garbow_hillstrom_in_boxes() -> Iterator[BoundedProblem]:
    """Most of the boxes cut off the free minimum, and some the start as well."""
    inf = np.inf
    boxes: dict[str, tuple[ArrayLike, ArrayLike]] = {
        "rosenbrock": ([-2, -1], [0.5, 2]),
        "freudenstein_roth": ([0, -30], [20, -0.9]),
        "powell_badly_scaled": ([0, 1], [1, 9]),
        "brown_badly_scaled": ([0, 3e-5], [1e6, 100]),
        "beale": ([0.6, 0.5], [10, 0.9]),
        "helical_valley": ([-100, -1, -1], [0.8, 1, 1]),
        "box_3d": ([0, 5, 0], [2, 9.5, 20]),
        "powell_singular": ([0.1, -20, -1, -1], [100, 20, 1, 50]),
        "wood": (-100, [0, 10, 100, 100]),
        "brown_dennis": ([-10, 0, -100, -20], [100, 15, 0, 0.2]),
        "biggs_exp6": ([0, 0, 0, 1, 0, 0], [2, 8, 1, 7, 5, 5]),
        "watson": ([-inf, 0, -0.1, 0, -1, 0], [0, 0.9, 0.1, 1, 0, inf]),
        "penalty_1": (np.resize([0, 1, 0, 0], 10), 100),
        "variably_dimensioned": (0, np.resize([10, 20, 0.5], 10)),
        "trigonometric": (np.resize([0, 0.06], 10), inf),
        "broyden_tridiagonal": (-0.65, inf),
    }
    for problem in MORE_GARBOW_HILLSTROM:
        yield _boxed(problem, *boxes[problem.name])


def chained_rosenbrock(n: int) -> BoundedProblem:
    def fun(x: Vector) -> tuple[float, Vector]:
        valley = x[1:] - x[:-1] ** 2
        gradient = np.append(0, 200 * valley) + np.append(
            2 * (x - 1)[:-1] - 400 * x[:-1] * valley, 0
        )
        return float(np.sum(100 * valley**2 + (1 - x[:-1]) ** 2)), gradient

    lower = np.resize([1.05, -100], n)
    return BoundedProblem("chained_rosenbrock", fun, np.full(n, 3.0), lower, 100)


def entropy(n: int) -> BoundedProblem:
    """It has no value outside its box."""
    costs = np.linspace(-3, 8, n)

    def fun(x: Vector) -> tuple[float, Vector]:
        excess = x.sum() / n - 0.5
        return float(x @ (np.log(x) + costs) + n * excess**2), np.log(x) + 1 + costs + 2 * excess

    return BoundedProblem("entropy", fun, np.full(n, 0.5), 1e-3, 1)


def degenerate_quadratic(n: int) -> BoundedProblem:
    """At its minimum a third of the variables lie on a bound with a gradient of zero."""
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((n, n)))[0]
    hessian = rotation * np.geomspace(1, 1e3, n) @ rotation.T
    solution, multipliers = np.resize([1.0, 0, 0], n), np.resize([0, 1.0, 0], n)

    def fun(x: Vector) -> tuple[float, Vector]:
        pull = hessian @ (x - solution)
        return float((x - solution) @ (pull / 2 + multipliers)), pull + multipliers

    return BoundedProblem("degenerate_quadratic", fun, np.full(n, 2.0), 0)


def _membrane(load: Vector, stiffness: Any = 1.0, aspect: float = 1.0) -> Any:
    """The energy of a membrane that is held at zero around a grid, and pushed by a load."""

    def fun(x: Vector) -> tuple[float, Vector]:
        height = np.pad(x.reshape(load.shape), 1)
        down, across = np.diff(height[:, 1:-1], axis=0), np.diff(height[1:-1], axis=1)
        force = -np.diff(aspect * stiffness * down, axis=0)
        force -= np.diff(across, axis=1) * np.broadcast_to(stiffness, down.shape)[1:, :1] / aspect
        return float(x @ (force / 2 - load).ravel()), (force - load).ravel()

    return fun


def _unit_grid(side: int) -> tuple[Vector, ...]:
    inner = np.arange(1, side + 1) / (side + 1)
    return tuple(np.meshgrid(inner, inner, indexing="ij"))


def torsion(side: int, twist: float) -> BoundedProblem:
    """Elastic-plastic torsion of a square bar. Its symmetry makes many variables tie."""
    u, v = _unit_grid(side)
    distance = np.minimum.reduce([u, 1 - u, v, 1 - v]).ravel()
    fun = _membrane(np.full(u.shape, twist / (side + 1) ** 2))
    return BoundedProblem(f"torsion_{twist}", fun, np.zeros(u.size), -distance, distance)


def journal_bearing(side: int, eccentricity: float) -> BoundedProblem:
    """The pressure in the oil film between two cylinders, which cannot be negative."""
    angle_step, length_step = 2 * np.pi / (side + 1), 20 / (side + 1)
    angle = 2 * np.pi * _unit_grid(side)[0]
    midpoints = (np.arange(side + 1)[:, None] + 0.5) * angle_step
    fun = _membrane(
        eccentricity * np.sin(angle) * angle_step * length_step,
        (1 + eccentricity * np.cos(midpoints)) ** 3,
        length_step / angle_step,
    )
    return BoundedProblem(f"bearing_{eccentricity}", fun, np.sin(angle).clip(0).ravel(), 0)


def obstacle(side: int, *, ceiling: bool) -> BoundedProblem:
    """A membrane stretched over bumps, and perhaps under others."""
    u, v = _unit_grid(side)
    bumps = (np.sin(9.2 * u) * np.sin(9.3 * v)).ravel()
    fun = _membrane(np.full(u.shape, 1 / (side + 1) ** 2))
    upper = bumps**2 + 0.02 if ceiling else np.inf
    return BoundedProblem(f"obstacle_{1 + ceiling}", fun, np.ones(u.size), bumps**3, upper)


def non_negative_least_squares(name: str, A: Vector, b: Vector) -> BoundedProblem:
    def fun(x: Vector) -> tuple[float, Vector]:
        residual = A @ x - b
        return float(residual @ residual) / 2, residual @ A

    return BoundedProblem(name, fun, np.zeros(A.shape[1]), 0)


def random_least_squares(rows: int, columns: int) -> BoundedProblem:
    rng = np.random.default_rng(rows)
    A = rng.standard_normal((rows, columns)) * np.geomspace(0.1, 1, columns)
    return non_negative_least_squares(f"nnls_{rows}x{columns}", A, rng.standard_normal(rows))


def deblurring(n: int) -> BoundedProblem:
    rng, places = np.random.default_rng(0), np.arange(n)
    blur = np.exp(-(((places[:, None] - places) / 3) ** 2)) / 5
    spikes = rng.random(n) * (rng.random(n) < 0.1)
    return non_negative_least_squares("deblurring", blur, blur @ spikes + rng.normal(0, 0.01, n))


def diabetes_least_squares() -> BoundedProblem:
    from sklearn.datasets import load_diabetes

    return non_negative_least_squares("nnls_diabetes", *load_diabetes(return_X_y=True))


def _digits(count: int) -> Vector:
    from sklearn.datasets import load_digits

    return np.asarray(load_digits().data[:count] / 16)


def digit_mixture() -> BoundedProblem:
    """One image as a sum of 300 others."""
    images = _digits(301)
    return non_negative_least_squares("nnls_digits", images[1:].T, images[0])


def digits_factorisation(count: int = 100, rank: int = 5) -> BoundedProblem:
    """Non-negative matrix factorisation."""
    images = _digits(count)

    def fun(x: Vector) -> tuple[float, Vector]:
        left, right = np.split(x.reshape(-1, rank), [count])
        residual = left @ right.T - images
        gradient = np.concatenate([residual @ right, residual.T @ left])
        return float(np.sum(residual**2)) / 2, gradient.ravel()

    x0 = np.random.default_rng(0).random(sum(images.shape) * rank) / 2
    return BoundedProblem("nmf_digits", fun, x0, 0)


def gaussian_process(count: int = 60) -> BoundedProblem:
    """The logarithms of ten length scales, a signal variance and a noise variance."""
    from sklearn.datasets import load_diabetes
    from sklearn.preprocessing import scale

    features, target = (scale(data[:count]) for data in load_diabetes(return_X_y=True))
    gaps = (features[:, None] - features) ** 2

    def fun(x: Vector) -> tuple[float, Vector]:
        scaled = gaps * np.exp(-2 * x[:-2])
        signal, noise = np.exp(x[-2] - scaled.sum(axis=2) / 2), np.exp(x[-1]) * np.eye(count)
        precision = np.linalg.inv(signal + noise)
        weights = precision @ target
        pull = (precision - np.outer(weights, weights)) / 2
        lengths = np.einsum("ij,ijk", pull * signal, scaled)
        value = (target @ weights - np.linalg.slogdet(precision)[1]) / 2
        return float(value), np.append(lengths, [np.sum(pull * signal), np.sum(pull * noise)])

    return BoundedProblem("gaussian_process", fun, np.zeros(12), np.log(1e-2), np.log(1e2))
