import numpy as np
import pytest
from scipy.optimize import LinearConstraint, OptimizeResult, OptimizeWarning, basinhopping
from scipy.optimize import minimize as scipy_minimize
from scipy.sparse.linalg import LinearOperator

import fastopt
from tests.minimize.objectives import rosenbrock

X0 = [-1.2, 1.0, 0.7]


@pytest.fixture(params=["lbfgs", "bfgs"])
def name(request):
    return request.param


def solve(name, fun=rosenbrock, x0=X0, jac=True, **arguments):
    method = getattr(fastopt.interop.scipy, name)
    return scipy_minimize(fun, x0, jac=jac, method=method, **arguments)


@pytest.mark.filterwarnings("error")
def test_gives_fastopts_run_as_scipys_result(name, capsys):
    calls = []
    result = solve(name, lambda x: calls.append(x) or rosenbrock(x))
    ours = fastopt.minimize(rosenbrock, X0, jac=True, method=name)
    assert isinstance(result, OptimizeResult) and "hess_inv" in repr(result)
    assert result.success and result.status == 0
    for key in ["x", "fun", "jac", "nit", "nfev", "message"]:
        np.testing.assert_array_equal(result[key], getattr(ours, key))
    assert result.njev == result.nfev == len(calls)
    assert capsys.readouterr().out == ""


def test_args_and_the_loose_shapes_that_scipy_allows(name):
    result = solve(name, lambda x, a: (x - a) ** 2, 0, lambda x, a: 2 * (x[0] - a), args=3.0)
    np.testing.assert_allclose(result.x, [3.0], strict=True)


def test_options(name, capsys):
    assert 1e-5 < abs(solve(name, tol=0.1).jac).max() <= 0.1
    assert abs(solve(name, tol=0.1, options={"gtol": 1e-9}).jac).max() <= 1e-9
    assert solve(name, options={"maxfun": 4, "maxls": 5}).nfev == 4
    assert solve(name, options={"maxiter": 4, "disp": True}).nit == 4
    assert "maxiter = 4" in capsys.readouterr().out


def test_maxcor_is_the_memory():
    ours = fastopt.minimize(rosenbrock, X0, jac=True, memory=2)
    np.testing.assert_array_equal(solve("lbfgs", options={"maxcor": 2}).x, ours.x)


def test_status_codes(name):
    results = [
        solve(name, options={"maxiter": 1}),
        solve(name, lambda x: (x @ x, -x)),
        solve(name, lambda x: (np.nan, x)),
        solve(name, callback=lambda x: next(iter(()))),
    ]
    assert [result.status for result in results] == [1, 2, 3, 99]
    assert not any(result.success for result in results)


def test_both_kinds_of_callback(name):
    points, results = [], []
    result = solve(name, callback=points.append)
    solve(name, callback=lambda intermediate_result: results.append(intermediate_result))
    np.testing.assert_array_equal(points, [each.x for each in results])
    assert len(points) == result.nit and results[-1].fun == result.fun


@pytest.mark.parametrize("maxiter", [0, 5])
def test_hess_inv_meets_the_last_secant_equation(name, maxiter):
    points = []
    H = solve(name, callback=points.append, options={"maxiter": maxiter}).hess_inv
    assert isinstance(H, LinearOperator if name == "lbfgs" else np.ndarray)
    dense = H.todense() if name == "lbfgs" else H
    if maxiter:
        s, y = points[-1] - points[-2], rosenbrock(points[-1])[1] - rosenbrock(points[-2])[1]
        np.testing.assert_allclose([H @ y, H.T @ y, dense @ y], [s, s, s])
    else:
        np.testing.assert_array_equal(dense, np.eye(3))


@pytest.mark.parametrize(
    "arguments",
    [
        {"constraints": {"type": "eq", "fun": sum}},
        {"constraints": [LinearConstraint(np.ones(3), 0, 1)]},
    ],
)
def test_bounds_and_constraints_are_refused_by_name(name, arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} are not supported"):
        solve(name, **arguments)


@pytest.mark.parametrize("jac", [None, "3-point"])
def test_a_gradient_is_needed(name, jac):
    with pytest.raises(TypeError, match=r"needs jac.*no finite differences.*approx_fprime"):
        solve(name, sum, jac=jac)


def test_limits_may_be_floats_as_in_scipy(name):
    assert solve(name, options={"maxiter": 4.0, "maxfun": np.inf}).nit == 4
    with pytest.raises(TypeError, match="maxiter must be an integer"):
        solve(name, options={"maxiter": 4.5})


def test_what_is_not_used_draws_a_warning(name):
    with pytest.warns(OptimizeWarning, match="does not use hess, ftol") as caught:
        assert solve(name, hess=np.diag, options={"ftol": 1.0}).success
    assert caught[0].filename == __file__


def test_serves_scipys_global_optimizers(name):
    def wavy(x):
        return x[0] ** 2 - 3 * np.cos(4 * x[0]), 2 * x + 12 * np.sin(4 * x)

    local = {"method": getattr(fastopt.interop.scipy, name), "jac": True}
    np.random.seed(0)
    assert basinhopping(wavy, [3.0], 30, stepsize=2, minimizer_kwargs=local).fun < -2.999
