import pickle
from pathlib import Path

import numpy as np
import pytest

import fastopt
from fastopt._state.format import ADDED_LATER
from tests.minimize.objectives import CENTRE, START, bowl, float32_regression, on, rosenbrock
from tests.support.backends import only
from tests.support.optional import need
from tests.support.pickles import with_read_only_buffers

METHODS = pytest.mark.parametrize("method", ["lbfgs", "bfgs"])
STATES = Path(__file__).parents[1] / "data" / "state"


def assert_same_run(found, expected):
    np.testing.assert_equal(found.state_dict(), expected.state_dict())
    assert found.message == expected.message


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("options", [{"memory": 3}, {"method": "bfgs"}], ids=["lbfgs", "bfgs"])
def test_through_a_file(backend, tmp_path, dtype, options):
    def run(maxiter, resume=None):
        x0 = backend.array(START, dtype)
        return fastopt.minimize(
            on(backend, bowl), x0, jac=True, maxiter=maxiter, resume=resume, **options
        )

    fastopt.save_state(tmp_path / "run.npz", run(5).state_dict())
    resumed, whole = run(9, fastopt.load_state(tmp_path / "run.npz")), run(9)
    assert (resumed.fun, resumed.nit, resumed.nfev) == (whole.fun, 9, whole.nfev)
    np.testing.assert_array_equal(backend.host(resumed.x), backend.host(whole.x), strict=True)


@METHODS
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_after_every_iteration_to_the_very_end(method, dtype):
    def noisy(x):
        value, gradient = rosenbrock(x)
        return value + 1, gradient + 10 * np.finfo(dtype).eps * np.sin(x * 1e20)

    def run(**options):
        x0 = START.ravel().astype(dtype)
        return fastopt.minimize(noisy, x0, jac=True, method=method, gtol=0, **options)

    result = run(maxiter=0)
    while result.status is fastopt.SolverStatus.OUT_OF_BUDGET:
        result = run(maxiter=result.nit + 1, resume=result)
    assert_same_run(result, run())


def test_after_a_callback_stopped_it_or_with_a_tighter_tolerance():
    def stop(state):
        raise StopIteration

    whole = fastopt.minimize(bowl, START, jac=True, memory=4)
    for options in [{"callback": stop}, {"gtol": 0.1}]:
        early = fastopt.minimize(bowl, START, jac=True, memory=4, **options)
        assert early.nit < whole.nit
        assert_same_run(fastopt.minimize(bowl, START, jac=True, resume=early), whole)


def test_a_search_cut_short_by_maxfun_is_repeated():
    whole = fastopt.minimize(rosenbrock, [-1.2, 1], jac=True)
    repeated = set()
    for maxfun in range(1, 20):
        early = fastopt.minimize(rosenbrock, [-1.2, 1], jac=True, maxfun=maxfun)
        resumed = fastopt.minimize(rosenbrock, early.x, jac=True, resume=early)
        np.testing.assert_array_equal(resumed.x, whole.x)
        repeated.add(resumed.nfev > whole.nfev)
    assert repeated == {False, True}


@METHODS
def test_results_and_states_are_independent_copies(method):
    def run(**options):
        return fastopt.minimize(bowl, START, jac=True, method=method, **options)

    early = run(maxiter=3)
    state = early.state_dict()
    before = pickle.dumps(state)
    early.x[...] = early.jac[...] = early.state_dict()["x"][...] = np.nan
    for resume in [early, early, state, with_read_only_buffers(early)]:
        assert_same_run(run(resume=resume), run())
    assert pickle.dumps(state) == before


@METHODS
@only("cuda-forwards", "cuda-card")
def test_moves_between_the_host_and_a_device(backend, method):
    options = {"jac": True, "method": method}
    result = fastopt.minimize(bowl, START, maxiter=3, **options)
    x0 = backend.array(START)
    result = fastopt.minimize(on(backend, bowl), x0, maxiter=6, resume=result, **options)
    result = fastopt.minimize(bowl, START, maxiter=9, resume=result, **options)
    np.testing.assert_allclose(result.x, fastopt.minimize(bowl, START, maxiter=9, **options).x)


def test_x0_gives_the_kind_of_array():
    torch = need("torch")
    early = fastopt.minimize(bowl, START, jac=True, maxiter=3)
    result = fastopt.minimize(
        lambda x: bowl(x.numpy()), torch.zeros(2, 3, dtype=torch.float64), jac=True, resume=early
    )
    assert torch.equal(result.x, torch.tensor(fastopt.minimize(bowl, START, jac=True).x))


@METHODS
def test_goes_on_from_a_format_1_file(method):
    state = fastopt.load_state(STATES / f"minimize_{method}.npz")
    result = fastopt.minimize(bowl, START, jac=True, method=method, resume=state, maxiter=6)
    whole = fastopt.minimize(bowl, START, jac=True, method=method, maxiter=6)
    assert state["nit"] == 5
    np.testing.assert_allclose(result.x, whole.x, rtol=1e-9)
    result = fastopt.minimize(bowl, START, jac=True, method=method, resume=result)
    np.testing.assert_allclose(result.x, CENTRE, atol=1e-5)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"x0": START.ravel()}, ValueError, r"must have shape \(6,\)"),
        ({"x0": START.astype("float32")}, TypeError, "must have dtype float32"),
        ({"method": "bfgs"}, ValueError, "resume comes from method='lbfgs'"),
        ({"memory": 7}, ValueError, "memory"),
        ({"history_dtype": "float32"}, ValueError, "resume comes from history_dtype='float64'"),
        ({"resume": "run.npz"}, TypeError, "resume must be a dict"),
        ({"resume": {"kind": "Adam"}}, ValueError, "must be of kind 'minimize'"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(arguments, error, words):
    early = fastopt.minimize(bowl, START, jac=True, maxiter=3)
    with pytest.raises(error, match=words):
        fastopt.minimize(**{"fun": bowl, "x0": START, "jac": True, "resume": early, **arguments})


@METHODS
def test_every_entry_is_checked(method):
    state = fastopt.minimize(bowl, START, jac=True, method=method, maxiter=3).state_dict()
    for key in state:
        missing = {other: value for other, value in state.items() if other != key}
        is_optional = key in ADDED_LATER["minimize"]
        for spoilt in [{**state, key: "text"}] + [missing] * (not is_optional):
            with pytest.raises((TypeError, ValueError), match="resume"):
                fastopt.minimize(bowl, START, jac=True, method=method, resume=spoilt)


def test_a_non_finite_start_cannot_be_resumed():
    failed = fastopt.minimize(lambda x: (1.0, np.nan * x), START, jac=True)
    with pytest.raises(ValueError, match="start afresh"):
        fastopt.minimize(bowl, START, jac=True, resume=failed)


@METHODS
def test_another_objective_is_minimised_from_where_the_run_stopped(backend, method):
    def run(shift, **options):
        fun = on(backend, lambda x: bowl(x - shift))
        return fastopt.minimize(fun, backend.array(START), jac=True, method=method, **options)

    early = run(0)
    assert not run(3, resume=early, maxfun=early.nfev).success
    assert run(np.nan, resume=early).status is fastopt.SolverStatus.NON_FINITE
    result = run(3, resume=early)
    assert result.success
    np.testing.assert_allclose(backend.host(result.x), CENTRE + 3, atol=1e-5)


def test_a_run_remembers_that_its_values_are_noisy():
    def run(**options):
        return fastopt.minimize(fun, np.zeros(20), jac=True, gtol=1e-6, **options)

    fun = float32_regression(0, 0)
    whole = run()
    early = run(maxiter=whole.nit - 1)
    assert early.state_dict()["noise"]
    assert_same_run(run(resume=early), whole)
