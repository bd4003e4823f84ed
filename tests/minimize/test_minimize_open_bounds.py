"""Objectives that are undefined on a bound, or singular just outside it."""

import numpy as np
import pytest

import fastopt
from fastopt import Bounds, SolverStatus
from tests.minimize.objectives import on
from tests.support.backends import only

COSTS = np.linspace(0, 20, 30)


@np.errstate(all="ignore")
def entropy(x):
    """The last variable's bound is an ordinary one, and active."""
    logs = np.log(x[:-1])
    return x[:-1] @ (logs + COSTS) + x[-1], np.append(logs + 1 + COSTS, 1)


def rooted(offset):
    """The first variable is lowest on its bound, with an infinite slope, and the second at 4."""

    @np.errstate(all="ignore")
    def fun(x):
        roots, residual = np.sqrt(x - offset), x - offset - np.array([-1, 4.25], x.dtype)
        return roots.sum() + residual @ residual / 2, 0.5 / roots + residual

    return fun


@pytest.mark.parametrize(("lower", "history_dtype"), [(0, None), (0, "float32"), (1e-12, None)])
def test_entropy_is_solved_over_nine_orders_of_magnitude(lower, history_dtype):
    options = {"bounds": Bounds(lower), "history_dtype": history_dtype}
    result = fastopt.minimize(entropy, np.ones(31), jac=True, **options)
    assert result.success and result.nfev < 400  # SciPy has not converged after 2000.
    np.testing.assert_allclose(result.x, [*np.exp(-1 - COSTS), lower], rtol=2e-5)


@pytest.mark.parametrize(("level", "most"), [(0.5, 1.0), (0, 1.5)])
def test_a_tiny_bound_hardly_slows_a_smooth_objective(level, most):
    A = np.r_[10 * np.diff(np.eye(100), axis=0), 0.1 * np.eye(100)]
    b = np.r_[np.zeros(99), np.sin(np.arange(100) / 9) + level]

    def fun(x):
        return np.sum((A @ x - b) ** 2) / 2, (A @ x - b) @ A

    plain, tiny = (
        fastopt.minimize(fun, np.ones(100), jac=True, bounds=Bounds(lower)) for lower in (0, 1e-8)
    )
    assert tiny.success and tiny.nfev <= most * plain.nfev


@only("cpu", "cuda-generic")
def test_a_scaled_run_resumes_to_the_same_bits(backend):
    def run(**options):
        x0 = backend.array(np.ones(31))
        return fastopt.minimize(on(backend, entropy), x0, jac=True, bounds=Bounds(0), **options)

    early = run(maxiter=8, memory=3)
    assert early.state_dict()["scaled"]
    resumed, whole = run(maxiter=9, resume=early), run(maxiter=9, memory=3)
    np.testing.assert_array_equal(backend.host(resumed.x), backend.host(whole.x))


@pytest.mark.parametrize(("dtype", "offset"), [("float64", 0), ("float64", 1), ("float32", 0)])
@pytest.mark.parametrize("side", [1, -1])
def test_the_last_float_before_the_bound_holds_a_variable(dtype, offset, side):
    def fun(x):
        value, gradient = rooted(offset)(side * x)
        return value, side * gradient

    def run(**options):
        box = Bounds(lb=offset) if side > 0 else Bounds(ub=-offset)
        x0 = np.full(2, side * (offset + 2), dtype)
        return fastopt.minimize(fun, x0, jac=True, bounds=box, **options)

    result = run()
    assert result.success and result.nfev < 20
    gap = side * result.x - offset
    assert gap[0] == (np.spacing(1.0) if offset else np.finfo(dtype).tiny)
    assert gap[1] == pytest.approx(4, abs=1e-4)
    np.testing.assert_array_equal(run(resume=run(maxiter=result.nit - 1)).x, result.x)


@pytest.mark.parametrize("outside", [np.nan, np.inf])
def test_an_objective_may_give_nothing_on_the_bound(outside):
    def fun(x):
        return rooted(0)(x) if x.all() else (outside, None)

    result = fastopt.minimize(fun, [2.0, 2.0], jac=True, bounds=Bounds(0))
    assert result.success and result.nfev < 60
    np.testing.assert_allclose(result.x, [0, 4], rtol=1e-5, atol=1e-300)


def test_a_step_stops_short_of_a_barrier(backend):
    def fun(x):
        return (x[0] + x[1] / 100 if x[0] else np.inf), np.array([1, 0.01])

    x0 = backend.array(np.array([0.5, 0.5]))
    result = fastopt.minimize(on(backend, fun), x0, jac=True, bounds=Bounds(0), maxiter=1)
    assert not result.success and "= 1," in result.message  # The inset's side holds no variable.
    np.testing.assert_allclose(backend.host(result.x)[0], 0.05)


@pytest.mark.parametrize(
    ("fun", "start"),
    [
        (lambda x: (np.sum((x - 8e-6) ** 2) * 1e5, (8e-6 - x) * 2e5), 3e-6),
        (lambda x: (x @ np.log(x), -np.log(x) - 1), 1e-7),
    ],
)
def test_a_wrong_gradient_beside_a_bound_is_no_success(fun, start):
    with np.errstate(all="ignore"):
        result = fastopt.minimize(fun, [start], jac=True, bounds=Bounds(0))
    assert result.status is SolverStatus.STALLED


@pytest.mark.parametrize(("weight", "on_bound"), [(1, -np.inf), (1e-6, -np.inf), (1, np.nan)])
def test_a_logarithm_has_no_minimum(weight, on_bound):
    def fun(x):
        return weight * np.log(x[0]) if x[0] else on_bound, weight / x

    with np.errstate(all="ignore"):
        result = fastopt.minimize(fun, [1e-3], jac=True, bounds=Bounds(0))
    assert result.status is SolverStatus.NON_FINITE
