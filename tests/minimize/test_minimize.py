import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.optimize

import fastopt
from fastopt import SolverStatus
from fastopt_bench.problems import MORE_GARBOW_HILLSTROM, logistic_regression
from tests.minimize.objectives import CENTRE, START, bowl, float32_regression, on, rosenbrock
from tests.quasi_newton.curvature_support import positive_definite
from tests.support.backends import only
from tests.support.memory import peak_bytes
from tests.support.optional import need
from tests.support.threads import numba_threads

METHODS = pytest.mark.parametrize("method", ["lbfgs", "bfgs"])
DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


@METHODS
@DTYPES
def test_converges_in_the_shape_and_dtype_of_x0(backend, method, dtype):
    x0, points = backend.array(START, dtype), []

    def fun(x):
        points.append(x)
        return bowl(x)

    result = fastopt.minimize(on(backend, fun), x0, jac=True, method=method)

    x = backend.host(result.x)
    assert result.status is SolverStatus.CONVERGED and result.success is True
    assert {(point.shape, point.dtype.name) for point in [x, *points]} == {(START.shape, dtype)}
    np.testing.assert_allclose(x, CENTRE, atol=1e-5)
    assert type(result.fun) is float and result.fun == bowl(x)[0]
    np.testing.assert_array_equal(backend.host(result.jac), bowl(x)[1], strict=True)
    assert result.nit < result.nfev == len(points) < 50
    np.testing.assert_array_equal(backend.host(x0), START.astype(dtype))


@METHODS
@only("cuda-forwards")
def test_an_iteration_on_a_device_moves_only_numbers(backend, method):
    stiffness = backend.array(np.linspace(1, 2, 50))

    def cost(maxiter):
        x0 = backend.array(np.full(50, 0.1))
        with backend.counting() as counts:
            result = fastopt.minimize(
                lambda x: ((stiffness * x * x).sum() / 2, stiffness * x),
                x0,
                jac=True,
                method=method,
                maxiter=maxiter,
            )
        return np.array([result.nfev, counts.waits, counts.uploads])

    assert list(cost(4) - cost(3)) == [1, 4, 0]


@METHODS
@pytest.mark.parametrize("problem", MORE_GARBOW_HILLSTROM, ids=lambda problem: problem.name)
def test_reaches_the_published_minimum(problem, method):
    result = fastopt.minimize(problem.fun, problem.x0, jac=True, method=method, gtol=1e-8)
    assert result.success, result.message
    assert any(result.fun == pytest.approx(low, rel=1e-5, abs=1e-8) for low in problem.minima)


def test_needs_about_as_few_evaluations_as_scipy():
    need("sklearn")
    ours = theirs = 0
    for problem in [*MORE_GARBOW_HILLSTROM, logistic_regression("breast_cancer")]:
        ours += fastopt.minimize(problem.fun, problem.x0, jac=True).nfev
        theirs += scipy.optimize.minimize(
            problem.fun, problem.x0, jac=True, method="L-BFGS-B", options={"ftol": 0}
        ).nfev
    assert ours <= 1.15 * theirs


@METHODS
def test_float32_converges_after_its_values_have_stopped_changing(method):
    def raised(x):
        value, gradient = bowl(x)
        return value + np.float32(1e6), gradient

    result = fastopt.minimize(raised, START.astype("float32"), jac=True, method=method)
    assert result.success
    np.testing.assert_allclose(result.x, CENTRE, atol=1e-5)


@METHODS
@pytest.mark.parametrize(
    ("dtype", "length", "height"),
    [
        ("float64", 1e-12, 1.0),
        ("float64", 1e20, 1.0),
        ("float64", 1.0, 1e100),
        ("float64", 1.0, 1e-100),
        ("float32", 1e10, 1.0),
        ("float32", 1.0, 1e25),
        ("float32", 1.0, 1e-25),
    ],
)
def test_any_units(method, dtype, length, height):
    def fun(x):
        value, gradient = bowl(x.astype("float64") / length)
        return value * height, gradient * (height / length)

    x0 = (START * length).astype(dtype)
    result = fastopt.minimize(fun, x0, jac=True, method=method, gtol=1e-4 * height / length)
    assert result.success and result.nit < 60
    np.testing.assert_allclose(result.x / length, CENTRE, atol=1e-4)


def test_a_gradient_function_and_args_give_the_same_run():
    together = fastopt.minimize(bowl, START, jac=True)
    apart = fastopt.minimize(
        lambda x, f: f(x)[0], START, jac=lambda x, f: f(x)[1].tolist(), args=(bowl,)
    )
    np.testing.assert_array_equal(apart.x, together.x)
    assert apart.nfev == together.nfev


@pytest.mark.parametrize(
    "x0",
    [
        3,
        np.array(3.0),
        [3, 4],
        np.arange(3),
        np.asfortranarray(START),
        START[::-1, ::2],
        np.broadcast_to(3.0, (2, 2)),
    ],
    ids=["number", "0-d", "list", "integers", "fortran", "strided", "broadcast"],
)
def test_any_start(x0):
    target = np.arange(np.size(x0)).reshape(np.shape(x0))
    result = fastopt.minimize(lambda x: (np.sum((x - target) ** 2), 2 * (x - target)), x0, jac=True)
    np.testing.assert_allclose(result.x, target.astype("float64"), atol=1e-5, strict=True)


@METHODS
@DTYPES
@pytest.mark.filterwarnings("error")
def test_pytorch_autograd(method, dtype):
    torch = need("torch")
    target = torch.tensor(CENTRE.astype(dtype))

    def fun(x):
        loss = torch.cosh(x.requires_grad_() - target).sum()
        loss.backward()
        return loss, x.grad

    x0 = torch.nn.Parameter(torch.zeros_like(target))
    seen = []
    result = fastopt.minimize(fun, x0, jac=True, method=method, callback=seen.append)
    torch.testing.assert_close(result.x, target, atol=2e-5, rtol=0)
    assert torch.equal(seen[-1].jac, result.jac)
    assert not x0.any() and x0.grad is None


def test_jax_gradients():
    jax = need("jax")
    fun = jax.jit(jax.value_and_grad(lambda x: jax.numpy.cosh(x - 1).sum()))
    result = fastopt.minimize(fun, jax.numpy.zeros(3), jac=True)
    np.testing.assert_allclose(result.x, np.ones(3, "float32"), atol=2e-5, strict=True)


@pytest.mark.parametrize("separate", [False, True])
def test_the_callers_functions_cannot_alter_the_run(separate):
    buffer = np.empty_like(START)

    def spoiling(x):
        value, buffer[...] = bowl(x)
        x[...] = np.nan
        return value, buffer

    def callback(state):
        state.x[...] = state.jac[...] = buffer[...] = np.nan

    fun = (lambda x: spoiling(x)[0]) if separate else spoiling
    jac = (lambda x: spoiling(x)[1]) if separate else True
    result = fastopt.minimize(fun, START, jac=jac, callback=callback)
    clean = fastopt.minimize(bowl, START, jac=True)
    np.testing.assert_array_equal([result.x, result.jac], [clean.x, clean.jac])


@pytest.mark.parametrize("keep", ["array", "view", "memoryview", "tensor"])
def test_the_objective_may_keep_its_arguments(keep):
    share = {"array": np.asarray, "view": np.transpose, "memoryview": memoryview}.get(keep)
    share, kept = share or need("torch").from_dlpack, []

    def fun(x):
        kept.append((share(x), share(x.copy())))
        return bowl(x)

    fastopt.minimize(fun, START, jac=True)
    np.testing.assert_array_equal(*zip(*kept, strict=True))


def test_the_gradient_may_be_the_argument_itself():
    result = fastopt.minimize(lambda x: (np.sum(x * x) / 2, x), 100 * START, jac=True)
    assert result.success
    np.testing.assert_array_equal(result.jac, result.x)


def test_the_callback_sees_each_iteration():
    seen = []
    result = fastopt.minimize(rosenbrock, [-1.2, 1], jac=True, callback=seen.append)
    assert [state.step for state in seen] == list(range(1, result.nit + 1))
    assert all(state.fun == rosenbrock(state.x)[0] for state in seen)
    assert np.all(np.diff([state.fun for state in seen]) < 0)
    assert seen[-1].nfev == result.nfev


def long_run(n=70_000, maxiter=8, **options):
    stiffness = np.geomspace(1, 1e3, n)
    return fastopt.minimize(
        lambda x: ((stiffness * x * x).sum() / 2, stiffness * x),
        np.ones(n),
        jac=True,
        maxiter=maxiter,
        **options,
    ).x


def test_the_same_bits_for_any_thread_count_and_from_several_threads():
    expected = long_run()
    with numba_threads(1):
        np.testing.assert_array_equal(long_run(), expected)
    with ThreadPoolExecutor(2) as pool:
        for run in [pool.submit(long_run) for _ in range(2)]:
            np.testing.assert_array_equal(run.result(), expected)


@pytest.mark.parametrize(
    ("n", "options", "vectors", "spare"),
    [(70_000, {"memory": 5}, 10, 10), (600, {"method": "bfgs"}, 300, 25)],
)
def test_memory_is_the_curvature_and_a_few_vectors(n, options, vectors, spare):
    long_run(n, 2, **options)
    peak = peak_bytes(lambda: long_run(n, 30, **options))
    assert vectors <= peak / (8 * n) <= 1.02 * vectors + spare


def test_importing_it_loads_only_numpy():
    code = "import fastopt, sys; fastopt.minimize; print({'scipy', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("penalty", [0, 1e-4])
def test_an_objective_worked_in_float32_converges_from_a_float64_start(penalty):
    for seed in range(5):
        fun = float32_regression(seed, penalty)
        result = fastopt.minimize(fun, np.zeros(20), jac=True, gtol=1e-6)
        assert result.success, result.message


def test_dense_float32_learns_a_hessian_at_the_edge_of_what_it_can_hold():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        hessian, x0 = positive_definite(rng, 10, 1e8), rng.standard_normal(10).astype("float32")
        result = fastopt.minimize(
            lambda x, B: (x @ B @ x / 2, B @ x),
            x0,
            jac=True,
            args=(hessian,),
            method="bfgs",
            gtol=1e-3,
        )
        assert result.success and result.nfev < 500


@METHODS
@only("generic", "cpu")
def test_only_the_objective_runs_under_the_callers_errstate(backend, method):
    stiffness = np.array([1e3, 1.0, 1e-42, 1e-50])

    def fun(x):
        assert np.geterr()["under"] == "raise"
        return stiffness @ x.astype("float64") ** 2, 2 * stiffness * x

    with np.errstate(all="raise"):
        assert fastopt.minimize(fun, np.ones(4, "float32"), jac=True, method=method).success


@pytest.mark.parametrize(("name", "method"), [("L-BFGS-B", "lbfgs"), ("BFGS", "bfgs")])
def test_scipys_names_and_hess_inv(name, method):
    seen = []
    result = fastopt.minimize(bowl, START, jac=True, method=name, maxiter=5, callback=seen.append)
    state = result.state_dict()
    s, y = (seen[-1].x - seen[-2].x).ravel(), (seen[-1].jac - seen[-2].jac).ravel()
    np.testing.assert_allclose(result.hess_inv @ y, s)
    if method == "lbfgs":
        result.hess_inv.clear()
    else:
        result.hess_inv[...] = 0
    assert state["method"] == method
    np.testing.assert_equal(result.state_dict(), state)


@only("cpu", "cuda-generic")
def test_the_true_inverse_hessian_needs_one_step(backend):
    hessian = positive_definite(np.random.default_rng(0), 5, 1e3)
    result = fastopt.minimize(
        on(backend, lambda x: (x @ hessian @ x / 2, hessian @ x)),
        backend.array(np.ones(5)),
        jac=True,
        method="bfgs",
        hess_inv0=backend.array(np.linalg.inv(hessian)),
    )
    assert result.success and result.nfev == 2


@pytest.mark.parametrize(("c1", "c2"), [(1e-4, 0.01), (0.45, 0.9)])
def test_every_step_meets_the_conditions_asked_for(c1, c2):
    seen = []
    fastopt.minimize(rosenbrock, [-1.2, 1], jac=True, c1=c1, c2=c2, callback=seen.append)
    for old, new in itertools.pairwise(seen):
        s = new.x - old.x
        assert new.fun <= old.fun + c1 * old.jac @ s
        assert abs(new.jac @ s) <= c2 * abs(old.jac @ s)
