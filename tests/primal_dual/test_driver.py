"""Stopping, the callback, the history and warm starts, for the first-order methods."""

import concurrent.futures
import dataclasses

import numpy as np
import pytest

from fastopt import SolverStatus, primal_dual
from fastopt.primal_dual.methods import METHODS, problem
from tests.primal_dual import problems

LASSO, OVERLAP, LATENT = (reference.by("restarted") for reference in problems.REFERENCES[:3])
each_method = pytest.mark.parametrize("method", METHODS)


@each_method
def test_running_out_is_no_success_and_the_count_is_exact(method):
    result = LASSO.solve(method=method, maxiter=23)
    assert (result.nit, result.success, result.method) == (23, False, method)
    assert result.status is SolverStatus.OUT_OF_BUDGET
    assert "Not converged in 23 steps" in result.message
    assert result.history.step.tolist() == [0, 10, 20, 23]
    assert result.history.fun[0] == pytest.approx(LASSO.objective_at_zero)
    assert (result.history.fun[-1], result.history.error[-1]) == (result.fun, result.error)
    assert result.fun == pytest.approx((1 + LASSO.gap(result)) * LASSO.objective)


def test_the_run_ends_at_the_first_check_within_tolerance():
    result = LASSO.solve(tol=1e-3, check_every=7)
    assert result.success is True
    assert result.nit % 7 == 0
    assert result.error <= 1e-3 < result.history.error[:-1].min()


@pytest.mark.parametrize("method", ["auto", "nested", "restarted", "fb"])
def test_watching_cannot_change_the_run(method):
    def vandal(state):
        state.x[:] = state.dual[:] = state.latent[:] = np.nan

    quiet = LATENT.solve(method=method, maxiter=45, tol=0)
    watched = LATENT.solve(method=method, maxiter=45, tol=0, check_every=4, callback=vandal)
    np.testing.assert_array_equal(watched.x, quiet.x)


def test_the_callback_sees_every_step_once():
    states = []
    result = LASSO.solve(maxiter=12, callback=states.append)
    assert [state.step for state in states] == list(range(1, 13))
    assert [state.step for state in states if state.fun is not None] == [10, 12]
    np.testing.assert_array_equal(states[-1].x, result.x)
    with pytest.raises(dataclasses.FrozenInstanceError):
        states[0].step = 0


@pytest.mark.parametrize("last", [3, 10])
def test_the_callback_can_stop_the_run(last):
    seen = []

    def stop(state):
        seen.append(state.step)
        if state.step == last:
            raise StopIteration

    result = LASSO.solve(callback=stop)
    assert (result.status, result.success, result.nit) == (SolverStatus.STOPPED, False, last)
    assert seen == list(range(1, last + 1))
    assert result.fun == LASSO.solve(maxiter=last).fun


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_other_exceptions_pass_through(error):
    def fail(state):
        raise error

    with pytest.raises(error):
        LASSO.solve(callback=fail)


def test_the_callback_keeps_its_own_floating_point_settings():
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        LASSO.solve(callback=lambda state: np.ones(1) / 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("method", ["nested", "restarted", "fb"])
def test_divergence_gives_the_last_finite_check(method, monkeypatch):
    monkeypatch.setattr(problem, "spectral_norm", lambda operator: 0.3)
    result = LASSO.solve(method=method)
    assert (result.status, result.success) == (SolverStatus.NON_FINITE, False)
    assert result.nit == result.history.step[-1] < 1000
    assert np.isfinite([*result.x, result.fun]).all()


def test_a_start_that_overflows_is_reported():
    result = LASSO.solve(x0=np.full(LASSO.p, 1e200))
    assert (result.status, result.nit) == (SolverStatus.NON_FINITE, 0)


@pytest.mark.parametrize("method", ["auto", *METHODS])
@pytest.mark.parametrize("reference", [OVERLAP, LATENT], ids=lambda r: r.name)
def test_a_warm_start_at_the_solution_stays_there(reference, method):
    solved = reference.solve(method="auto", tol=1e-12)
    assert reference.solve(method=method, warm_start=solved).nit == 0
    options = {"keep": 1.0} if method == "stochastic" else {}
    moved = reference.solve(method=method, warm_start=solved, tol=0, maxiter=5, **options)
    np.testing.assert_allclose(moved.x, solved.x, atol=1e-9)


def test_a_warm_start_shortens_a_path():
    strong, weaker = OVERLAP.solve(), OVERLAP.penalty_at(0.99 * OVERLAP.lam)
    cold = primal_dual.solve(OVERLAP.A, OVERLAP.b, weaker, method="restarted")
    warm = primal_dual.solve(OVERLAP.A, OVERLAP.b, weaker, method="restarted", warm_start=strong)
    assert 0 < warm.nit < cold.nit
    assert warm.fun == pytest.approx(cold.fun, rel=1e-6)


def test_a_dual_from_a_stronger_penalty_certifies_nothing():
    weak = primal_dual.solve(
        LASSO.A, LASSO.b, primal_dual.L1(1), warm_start=LASSO.solve(), maxiter=0
    )
    assert not weak.success
    assert abs(weak.dual).max() == pytest.approx(1)


@pytest.mark.parametrize("reference", [LASSO, LATENT], ids=lambda r: r.name)
def test_x0_is_the_start_and_is_left_alone(reference):
    x0 = reference.x.copy()
    start = reference.solve(x0=x0, maxiter=0)
    np.testing.assert_allclose(start.x, reference.x)
    assert not np.shares_memory(start.x, x0)
    assert reference.solve(x0=x0).success
    np.testing.assert_array_equal(x0, reference.x)


@each_method
@pytest.mark.parametrize(("A", "b"), [(LASSO.A, 0 * LASSO.b), (0 * LASSO.A, LASSO.b)])
def test_a_zero_gradient_at_zero_gives_zero(A, b, method):
    result = LASSO.solve(A, b, method=method, x0=np.ones(LASSO.p))
    assert (result.success, result.nit, result.fun) == (True, 0, pytest.approx(b @ b / 2))
    assert not result.x.any()
    assert len(result.zero_blocks) == LASSO.p


def test_progress_is_shown_only_on_request(capsys):
    LASSO.solve(maxiter=20)
    assert capsys.readouterr() == ("", "")
    LASSO.solve(maxiter=20, progress=True)
    assert "restarted" in capsys.readouterr().err


def test_threads_get_the_same_bits():
    alone = OVERLAP.solve().x
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        for x in pool.map(lambda _: OVERLAP.solve().x, range(3)):
            np.testing.assert_array_equal(x, alone)


@pytest.mark.parametrize("method", ["auto", *METHODS])
def test_numpy_set_to_raise_affects_only_the_callback(method):
    A, seen = np.diag([1, 1e-200, 1e-320]), []
    penalty = primal_dual.GroupLasso(5e-324, [[0, 1], [1, 2]])
    options = {"method": method, "maxiter": 3, **({"seed": 0} if method == "stochastic" else {})}
    expected = primal_dual.solve(A, [1, 1e-200, 0], penalty, **options)
    with np.errstate(all="raise"):
        result = primal_dual.solve(
            A, [1, 1e-200, 0], penalty, callback=lambda _: seen.append(np.geterr()), **options
        )
    assert result.x.tolist() == expected.x.tolist()
    assert {mode for modes in seen for mode in modes.values()} == {"raise"}
