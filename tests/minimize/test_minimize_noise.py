"""Noisy values must not stall a run, and nothing else may be taken for noise."""

import numpy as np
import pytest

import fastopt
from fastopt import SolverStatus
from tests.minimize.objectives import CENTRE, START, bowl

METHODS = pytest.mark.parametrize("method", ["lbfgs", "bfgs"])


@METHODS
@pytest.mark.parametrize("distance", [300, 1e-4])
def test_a_small_difference_of_large_terms(method, distance):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        A, solution = (
            rng.standard_normal((50, 10)) * np.geomspace(1, 30, 10),
            rng.normal(0, 300, 10),
        )
        G, c, constant = A.T @ A, A.T @ A @ solution, np.sum((A @ solution) ** 2)
        result = fastopt.minimize(
            lambda x, G, c, constant: (x @ G @ x - 2 * c @ x + constant, 2 * (G @ x - c)),
            solution + distance * rng.standard_normal(10),
            jac=True,
            args=(G, c, constant),
            method=method,
        )
        assert result.success, result.message
        np.testing.assert_allclose(result.x, solution, atol=1e-6)


@pytest.mark.parametrize("bounds", [None, fastopt.Bounds(0.1)])
@pytest.mark.parametrize("height", [1e-20, 1, 1e20])
def test_random_errors_in_any_units(height, bounds):
    rng = np.random.default_rng(0)

    def fun(x):
        value, gradient = bowl(x)
        return height * (value - 3 + 1e-4 * rng.standard_normal()), height * gradient

    result = fastopt.minimize(fun, START, jac=True, gtol=1e-8 * height, bounds=bounds)
    assert result.success, result.message
    assert 1e-5 < result.state_dict()["noise"] / height < 1e-2


@METHODS
@pytest.mark.parametrize("slope_outside", [0, 1])
@pytest.mark.parametrize("penalty", [1e3, 1e10])
def test_a_cliff_is_not_noise_and_ends_the_run_soon(method, penalty, slope_outside):
    def fun(x):
        value, gradient = np.sum((x - 3) ** 2), 2 * (x - 3)
        return (value, gradient) if x[0] < 1 else (value + penalty, slope_outside * gradient)

    for x0 in np.random.default_rng(0).normal(0, 0.3, (3, 3)):
        result = fastopt.minimize(fun, x0, jac=True, method=method)
        assert result.status is SolverStatus.STALLED and result.x[0] < 1 and result.nfev < 2000


@pytest.mark.parametrize("scale", [1e-4, 1e-2, 1, 100])
def test_a_wrong_gradient_is_not_noise(scale):
    def to_a_maximum(x):
        return -np.cos(x).sum(), -scale * np.sin(x)

    def to_another_place(x):
        return bowl(x)[0], scale * (x - CENTRE - 2)

    for fun in (to_a_maximum, to_another_place):
        result = fastopt.minimize(fun, START / 4, jac=True, gtol=1e-5 * scale)
        assert result.status is SolverStatus.STALLED and result.fun <= fun(START / 4)[0]
