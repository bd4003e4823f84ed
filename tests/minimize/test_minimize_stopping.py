"""Every way in which a run ends without converging, and every refusal."""

import numpy as np
import pytest

import fastopt
from fastopt import SolverStatus
from tests.minimize.objectives import START, bowl, on, rosenbrock

METHODS = pytest.mark.parametrize("method", ["lbfgs", "bfgs"])


def assert_ended(result, status, words):
    assert result.status is status, result.message
    assert result.success is False
    assert words in result.message


def barrier(outside):
    """x - log(x), scaled so that the first trials leave its domain. The minimum is at 0.01."""

    def fun(x):
        return (np.sum(100 * x - np.log(x)), 100 - 1 / x) if np.all(x > 0) else outside(x)

    return fun


def test_a_start_that_has_converged_is_evaluated_once():
    result = fastopt.minimize(rosenbrock, [1, 1], jac=True, gtol=0, maxiter=0)
    assert (result.success, result.nit, result.nfev) == (True, 0, 1)


@pytest.mark.parametrize("maxiter", [0, 3])
def test_maxiter(maxiter):
    result = fastopt.minimize(bowl, START, jac=True, maxiter=maxiter)
    assert_ended(result, SolverStatus.OUT_OF_BUDGET, f"maxiter = {maxiter}")
    assert result.nit == maxiter


def test_converging_on_the_last_iteration_allowed_is_a_success():
    free = fastopt.minimize(bowl, START, jac=True)
    assert fastopt.minimize(bowl, START, jac=True, maxiter=free.nit, maxfun=free.nfev).success


@pytest.mark.parametrize("maxfun", range(1, 12))
def test_maxfun_is_never_exceeded(maxfun):
    result = fastopt.minimize(rosenbrock, [-1.2, 1], jac=True, maxfun=maxfun)
    assert_ended(result, SolverStatus.OUT_OF_BUDGET, f"maxfun = {maxfun}")
    assert result.nfev == maxfun
    np.testing.assert_equal((result.fun, result.jac), rosenbrock(result.x))


def test_the_callback_can_stop_the_run():
    def callback(state):
        if state.step == 2:
            raise StopIteration

    result = fastopt.minimize(bowl, START, jac=True, callback=callback)
    assert_ended(result, SolverStatus.STOPPED, "callback")
    assert result.nit == 2


@pytest.mark.parametrize("error", [KeyboardInterrupt, StopIteration, ZeroDivisionError])
def test_errors_from_the_objective_pass_through(error):
    def fun(x):
        if not np.array_equal(x, START):
            raise error
        return bowl(x)

    with pytest.raises(error):
        fastopt.minimize(fun, START, jac=True)


@pytest.mark.parametrize(
    ("value", "gradient"), [(np.nan, 0), (np.inf, 0), (-np.inf, 0), (1, np.nan), (1, np.inf)]
)
def test_a_non_finite_start(backend, value, gradient):
    fun = on(backend, lambda x: (float(value), [0.0, gradient]))
    result = fastopt.minimize(fun, backend.array([1.0, 2.0]), jac=True)
    assert_ended(result, SolverStatus.NON_FINITE, "at x0")
    assert (result.nit, result.nfev) == (0, 1)


@pytest.mark.parametrize(
    "outside", [lambda x: (np.inf, 0 * x), lambda x: (-1e9, np.nan * x)], ids=["value", "gradient"]
)
def test_backs_off_from_outside_the_domain(backend, outside):
    result = fastopt.minimize(on(backend, barrier(outside)), backend.array([0.3, 0.1]), jac=True)
    assert result.success
    np.testing.assert_allclose(backend.host(result.x), 0.01, rtol=1e-6)


def test_no_gradient_is_needed_outside_the_domain():
    fun = barrier(lambda x: (np.inf, None))

    def jac(x):
        assert np.all(x > 0)
        return fun(x)[1]

    assert fastopt.minimize(fun, [0.3, 0.1], jac=True).success
    assert fastopt.minimize(lambda x: fun(x)[0], [0.3, 0.1], jac=jac).success


@METHODS
def test_an_objective_that_turns_nan_leaves_the_last_good_point(method):
    calls = iter(range(1000))

    def fun(x):
        return bowl(x) if next(calls) < 5 else (np.nan, x)

    result = fastopt.minimize(fun, START, jac=True, method=method)
    assert_ended(result, SolverStatus.NON_FINITE, "infinite or NaN")
    assert result.fun == bowl(result.x)[0] < bowl(START)[0]


@METHODS
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("power", [1, 2])
def test_an_unbounded_objective_ends_soon_and_never_sees_infinity(method, dtype, power):
    @np.errstate(over="ignore")
    def fun(x):
        assert np.isfinite(x).all()
        return -np.sum(x**power), -power * x ** (power - 1)

    result = fastopt.minimize(fun, np.ones(2, dtype), jac=True, method=method)
    assert_ended(result, SolverStatus.NON_FINITE, "unbounded")
    assert np.isfinite(result.fun) and result.nfev < 1000


@METHODS
@pytest.mark.parametrize(
    "fun",
    [
        lambda x: (bowl(x)[0], -bowl(x)[1]),
        lambda x: (1.0, np.ones_like(x)),
        lambda x: (abs(x - np.pi).sum(), np.where(x > np.pi, 1.0, -1.0)),
    ],
    ids=["wrong sign", "constant", "kink"],
)
def test_a_gradient_that_misleads_stalls(method, fun):
    result = fastopt.minimize(fun, START, jac=True, method=method)
    assert_ended(result, SolverStatus.STALLED, "gtol")
    assert result.fun <= fun(START)[0] and result.nfev < 3000


@METHODS
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_an_unreachable_gtol_stalls_at_rounding_error(method, dtype):
    rng = np.random.default_rng(0)
    A, b = rng.standard_normal((60, 20)).astype(dtype), rng.standard_normal(60).astype(dtype)

    def fun(x):
        residual = A @ x - b
        return residual @ residual / 2, residual @ A

    result = fastopt.minimize(fun, np.zeros(20, dtype), jac=True, method=method, gtol=0)
    assert_ended(result, SolverStatus.STALLED, dtype)
    assert abs(result.jac).max() < 200 * np.finfo(dtype).eps and result.nfev < 1000


def never(x):
    raise AssertionError("the objective was called")


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"bounds": [(0, 1)], "method": "BFGS"}, ValueError, "bounds is for method='lbfgs'"),
        ({"constraints": {"type": "eq"}}, ValueError, "constraints are not supported"),
        ({"fun": 3}, TypeError, "fun must be a function"),
        ({"jac": None}, TypeError, "jac must be True"),
        ({"jac": "2-point"}, TypeError, "no finite differences"),
        ({"args": [1]}, TypeError, "args must be a tuple"),
        ({"method": "newton"}, ValueError, "method must be one of"),
        ({"gtol": np.nan}, ValueError, "gtol must be"),
        ({"gtol": -1}, ValueError, "gtol must be"),
        ({"maxiter": 1e3}, TypeError, "maxiter must be an integer"),
        ({"maxfun": 0}, ValueError, "maxfun must be at least 1"),
        ({"c1": 0}, ValueError, "c1 must be"),
        ({"c1": 0.5, "c2": 0.4}, ValueError, "c2 must be a finite number above 0.5"),
        ({"maxls": 0}, ValueError, "maxls must be at least 1"),
        ({"memory": 0}, ValueError, "memory must be at least 1"),
        ({"memory": 5, "method": "bfgs"}, ValueError, "memory is for method='lbfgs'"),
        ({"history_dtype": "float16"}, TypeError, "history_dtype must be float32"),
        ({"hess_inv0": [[1.0]]}, ValueError, "hess_inv0 is for method='bfgs'"),
        ({"hess_inv0": [[-1.0]], "method": "bfgs"}, ValueError, "must be positive definite"),
        ({"callback": 1}, TypeError, "callback must be a function"),
        ({"x0": []}, ValueError, "at least one element"),
        ({"x0": [1, np.inf]}, ValueError, "x0 has an infinite"),
        ({"x0": np.ones(2, complex)}, TypeError, "x0 has dtype complex"),
        ({"x0": np.ma.ones(2)}, TypeError, "x0 is a masked array"),
    ],
)
def test_bad_arguments_are_refused_before_any_evaluation(arguments, error, words):
    with pytest.raises(error, match=words):
        fastopt.minimize(**{"fun": never, "x0": [1.0], "jac": True, **arguments})


@pytest.mark.parametrize(
    ("returned", "jac", "error", "words"),
    [
        (1.0, True, TypeError, r"must return \(value, gradient\); got float"),
        (np.ones(2), True, TypeError, "got ndarray"),
        ((1.0, [1, 1], "aux"), True, TypeError, "tuple of length 3"),
        ((1.0, [1, 1]), never, TypeError, "pass jac=True"),
        ((np.ones(2), [1, 1]), True, ValueError, "must be a single number"),
        ((None, [1, 1]), True, TypeError, "the value of fun"),
        ((1j, [1, 1]), True, TypeError, "the value of fun"),
        ((1.0, None), True, TypeError, "the gradient"),
        ((1.0, 1.0), True, ValueError, r"the gradient has shape \(\)"),
        ((1.0, np.ones((2, 1))), True, ValueError, r"must have shape \(2,\)"),
        ((1.0, np.ones(2, complex)), True, TypeError, "the gradient has dtype complex"),
    ],
)
def test_bad_returns_are_refused(returned, jac, error, words):
    with pytest.raises(error, match=words):
        fastopt.minimize(lambda x: returned, [1.0, 2.0], jac=jac)


def test_a_gradient_on_another_device_is_refused(cuda_backend):
    with pytest.raises(ValueError, match="the gradient is on the host, but x0 is on cuda"):
        fastopt.minimize(lambda x: (1.0, np.ones(2)), cuda_backend.array([1.0, 2.0]), jac=True)
