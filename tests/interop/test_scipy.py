import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.optimize import (
    Bounds,
    LbfgsInvHessProduct,
    LinearConstraint,
    OptimizeResult,
    OptimizeWarning,
    approx_fprime,
    basinhopping,
    rosen,
)
from scipy.optimize import minimize as scipy_minimize
from scipy.sparse.linalg import LinearOperator

import fastopt
from fastopt._minimize.box import Box
from fastopt._minimize.driver import MinimizeState
from fastopt.interop.scipy.differences import FiniteDifferences
from fastopt.interop.scipy.monitor import Monitor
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
def test_constraints_are_refused_by_name(name, arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} are not supported"):
        solve(name, **arguments)


def test_limits_may_be_floats_as_in_scipy(name):
    assert solve(name, options={"maxiter": 4.0, "maxfun": np.inf}).nit == 4
    assert solve(name, options={"maxiter": 4.5}).nit == 5
    with pytest.raises(TypeError, match="maxiter must be an integer"):
        solve(name, options={"maxiter": np.nan})


def test_what_is_not_used_draws_a_warning(name):
    with pytest.warns(OptimizeWarning, match="does not use hess, xtol") as caught:
        assert solve(name, hess=np.diag, options={"xtol": 1.0}).success
    assert caught[0].filename == __file__


@pytest.mark.parametrize("bounds", [[(None, 0.5)] * 3, Bounds(ub=0.5)])
def test_lbfgs_takes_bounds_and_bfgs_refuses_them(bounds):
    theirs = scipy_minimize(rosenbrock, X0, jac=True, bounds=bounds, tol=1e-12)
    np.testing.assert_allclose(solve("lbfgs", bounds=bounds).x, theirs.x, atol=1e-6)
    with pytest.raises(ValueError, match="bounds is for method='lbfgs'"):
        solve("bfgs", bounds=bounds)


def test_ftol_stops_at_the_first_small_fall(name):
    values = []

    def note(intermediate_result):
        values.append(intermediate_result.fun)

    result = solve(name, callback=note, options={"ftol": 1e-3})
    falls = -np.diff(values) / np.maximum(values[:-1], 1)
    assert result.success and result.status == 0 and "ftol" in result.message
    assert falls[-1] <= 1e-3 < falls[:-1].min()


def test_a_step_that_a_bound_cut_short_is_not_convergence():
    monitor = Monitor(np.ones(2), Box(np.zeros(2), np.full(2, np.inf)), {"ftol": 0.1})
    for x in ([0.5, 1e-9], [0.5, 0.0]):
        monitor(MinimizeState(1, np.array(x), 1.0, None, 1))
    with pytest.raises(StopIteration):
        monitor(MinimizeState(1, np.array([0.4, 0.0]), 1.0, None, 1))


def test_xrtol_return_all_and_norm():
    result = solve("bfgs", options={"xrtol": 1e-2, "return_all": True})
    points = np.array(result.allvecs)
    shares = np.linalg.norm(np.diff(points, axis=0), axis=1) / np.linalg.norm(points[1:], axis=1)
    assert result.success and shares[-1] <= 1e-2 < shares[:-1].min()
    np.testing.assert_array_equal(points[[0, -1]], [X0, result.x])
    for gtol in np.geomspace(1e-3, 10, 9):
        assert abs(solve("bfgs", options={"norm": 1, "gtol": gtol}).jac).sum() <= gtol


def test_c1_c2_and_hess_inv0_reach_the_solver():
    options = {"c1": 0.05, "c2": 0.1, "hess_inv0": np.diag([1e-3, 2e-3, 3e-3])}
    ours = fastopt.minimize(rosenbrock, X0, jac=True, method="BFGS", **options)
    np.testing.assert_array_equal(solve("bfgs", options=options).x, ours.x)
    assert ours.nfev != solve("bfgs").nfev


@pytest.mark.parametrize("jac", [None, "3-point"])
def test_finite_differences_are_scipys_and_are_counted(name, jac):
    calls = []
    result = solve(name, lambda x: calls.append(x) or rosen(x), jac=jac)
    assert result.success and result.nfev == len(calls) >= 4 * result.njev
    np.testing.assert_allclose(result.x, 1, atol=1e-4)
    first = solve(name, rosen, jac=jac, options={"maxiter": 0})
    np.testing.assert_array_equal(first.jac, approx_fprime(X0, rosen))
    first = solve(name, rosen, jac=jac, options={"maxiter": 0, "eps": [0.1, 0.2, 0.3]})
    np.testing.assert_array_equal(first.jac, approx_fprime(X0, rosen, [0.1, 0.2, 0.3]))


@pytest.mark.parametrize("is_central", [False, True])
def test_finite_differences_stay_in_the_box(is_central):
    x = np.array([1.0, 1.0, 1.0, 1.0, 1.0, -1.0])
    box = Box(np.array([-9, 1, -9, 1, 1 - 1e-8, -1]), np.array([9, 9, 1, 1, 1 + 2e-9, 9]))

    def fun(point):
        assert (box.lower <= point).all() and (point <= box.upper).all()
        return np.sum(np.exp(point))

    estimate = FiniteDifferences(fun, (), box, None, None, map)
    estimate.is_central = is_central
    errors = abs(estimate(x)[1] - np.exp(x) * estimate.is_movable)
    assert errors.max() < 1e-5 and errors[[0, 1, 2, 5]].max() < (1e-8 if is_central else 1e-6)
    assert estimate.nfev == estimate.calls_per_gradient == (11 if is_central else 6)


def test_a_fixed_variable_has_no_estimated_derivative():
    result = solve("lbfgs", rosen, jac=None, bounds=[(1, 1), (None, None), (None, None)])
    assert result.success and list(np.isnan(result.jac)) == [True, False, False]


@pytest.mark.parametrize(
    "fun",
    [lambda x: rosen(x) + 1e4, lambda x: np.float32(np.sum((x - 1) ** 2))],
    ids=["large values", "float32 values"],
)
def test_central_differences_take_over_where_forward_ones_are_too_coarse(name, fun):
    result = solve(name, fun, x0=[0.5, 0.75, 2.0], jac=None)
    assert result.success, result.message
    np.testing.assert_allclose(result.x, 1, atol=1e-4)


@pytest.mark.parametrize(
    ("fun", "x0", "solution"),
    [
        (rosen, np.array([-1.2, 1], "float32"), 1),
        (lambda x: np.float32(1000 + np.sum((x - 1) ** 2)), [0.0, 0.0], 1),
        (lambda x: 1e13 + np.sum((x - 1) ** 2), [0.0, 0.0], 1),
    ],
    ids=["its error cancels the gradient", "lost in float32", "lost in a large value"],
)
def test_an_estimate_of_zero_is_not_taken_on_trust(name, fun, x0, solution):
    np.testing.assert_allclose(solve(name, fun, x0, jac=None).x, solution, atol=0.05)


def test_differences_shorten_for_small_variables():
    data = np.random.default_rng(0).normal(3e-5, 1e-5, 200)

    def negative_log_likelihood(p):
        return np.log(p[1]) + np.mean((data - p[0]) ** 2) / (2 * p[1] ** 2)

    bounds = [(None, None), (1e-12, None)]
    result = solve("lbfgs", negative_log_likelihood, [0, 1], None, bounds=bounds)
    np.testing.assert_allclose(result.x, [data.mean(), data.std()], rtol=1e-6)


def test_a_variable_that_changes_nothing_still_converges(name):
    result = solve(name, lambda x: (x[0] - 1) ** 2, [0.0, 5.0], jac=None)
    assert result.success and result.x[1] == 5 and result.nfev < 40


def test_no_success_without_the_calls_to_confirm_it(name):
    result = solve(name, lambda x: np.float32(x @ x), jac=None, options={"maxfun": 5})
    assert (result.status, result.nfev) == (1, 4)


def test_a_float32_start_keeps_to_bounds_that_float32_cannot_hold():
    bounds, seen = [(0.3, 0.3), (0, 1)], set()
    solve("lbfgs", lambda x: seen.add(float(x[0])) or x @ x, np.ones(2, "f4"), None, bounds=bounds)
    assert seen == {0.3}


@pytest.mark.parametrize(("maxiter", "history_dtype"), [(2, None), (5, None), (5, "float32")])
def test_hess_inv_has_its_pairs_oldest_first(maxiter, history_dtype):
    points, options = [X0], {"maxiter": maxiter, "maxcor": 3, "history_dtype": history_dtype}
    H = solve("lbfgs", callback=points.append, options=options).hess_inv
    steps = np.diff(points, axis=0)[-3:]
    changes = np.diff([rosenbrock(np.array(x))[1] for x in points], axis=0)[-3:]
    scales = H.sk[:, :1] / steps[:, :1]
    np.testing.assert_allclose([H.sk / scales, H.yk / scales], [steps, changes], rtol=2e-7)
    theirs = LbfgsInvHessProduct(H.sk, H.yk)
    np.testing.assert_allclose([H.n_corrs, *H.rho], [theirs.n_corrs, *theirs.rho])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(H)) @ np.eye(3), H.todense())


@pytest.mark.parametrize("maxfun", [4, 30, 31])
def test_maxfun_counts_the_calls_for_differences(name, maxfun):
    result = solve(name, rosen, jac=None, options={"maxfun": maxfun})
    assert result.status == 1 and f"maxfun = {maxfun}" in result.message
    assert maxfun - 4 < result.nfev <= maxfun


def test_workers_share_the_differences():
    alone = solve("lbfgs", rosen, jac=None)
    with ThreadPoolExecutor(2) as pool:
        for workers in (pool.map, 2):
            shared = solve("lbfgs", rosen, jac=None, options={"workers": workers})
            np.testing.assert_equal([shared.nfev, *shared.x], [alone.nfev, *alone.x])


def test_serves_scipys_global_optimizers(name):
    def wavy(x):
        return x[0] ** 2 - 3 * np.cos(4 * x[0]), 2 * x + 12 * np.sin(4 * x)

    local = {"method": getattr(fastopt.interop.scipy, name), "jac": True}
    np.random.seed(0)
    assert basinhopping(wavy, [3.0], 30, stepsize=2, minimizer_kwargs=local).fun < -2.999
