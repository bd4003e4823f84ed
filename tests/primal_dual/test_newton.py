"""The default method on raw, badly scaled, collinear and degenerate data."""

import pickle

import numpy as np
import pytest
import scipy.sparse

from fastopt import SolverStatus, primal_dual
from fastopt.primal_dual import L1, GraphFusedLasso, GroupLasso, solve
from tests.primal_dual.oracles import PENALTIES, assert_optimal, random_blocks, total_variation
from tests.primal_dual.problems import FUSED, LASSO, LATENT, LOGISTIC, OVERLAP
from tests.support.memory import peak_bytes
from tests.support.optional import need

FLAWS = {
    "scaled": lambda A, rng: A * 10 ** rng.uniform(-4, 4, A.shape[1]),
    "uncentred": lambda A, rng: A + 10 ** rng.uniform(0, 3, A.shape[1]),
    "timestamps": lambda A, rng: np.c_[1.7e9 + 1e5 * A[:, 0], A[:, 1:]],
    "correlated": lambda A, rng: A[:, :1] + 1e-4 * A,
    "repeated": lambda A, rng: A[:, rng.integers(A.shape[1], size=A.shape[1])],
    "constant": lambda A, rng: np.c_[np.zeros(len(A)), A[:, 2:] > 1, np.full(len(A), 3.3)],
}


def chain(n):
    return np.c_[np.arange(n - 1), np.arange(1, n)]


@pytest.mark.parametrize("loss", ["quadratic", "logistic"])
@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.parametrize("kind", PENALTIES)
def test_flawed_columns_give_the_optimum(kind, flaw, loss):
    rng = np.random.default_rng([PENALTIES.index(kind), list(FLAWS).index(flaw), len(loss)])
    for n, p, free_share, intercept in [(80, 12, 0.1, True), (30, 140, 0, rng.random() < 0.5)]:
        A = rng.standard_normal((n, p))
        b = A[:, :4].sum(axis=1) + 2 * rng.standard_normal(n) + 1
        A, b = FLAWS[flaw](A, rng), b if loss == "quadratic" else np.sign(b)
        blocks = random_blocks(kind, p, rng, free_share)
        given = scipy.sparse.csr_array(A) if rng.random() < 0.3 else A
        penalty = blocks.at(10 ** rng.uniform(-1, 0.5))
        result = solve(given, b, penalty, loss=loss, intercept=intercept)
        assert_optimal(result, A, b, blocks, loss, intercept)


@pytest.mark.parametrize("kind", PENALTIES)
def test_careful_steps_alone_reach_the_optimum(kind, monkeypatch):
    monkeypatch.setattr(primal_dual.newton.solver, "_CAREFUL_FROM", 0)
    rng = np.random.default_rng(0)
    A, b = FLAWS["scaled"](rng.standard_normal((40, 12)), rng), rng.standard_normal(40)
    blocks = random_blocks(kind, 12, rng)
    assert_optimal(solve(A, b, blocks.at(1)), A, b, blocks)


@pytest.mark.parametrize("layout", ["C", "F", "sparse"])
@pytest.mark.parametrize("loss", ["quadratic", "logistic"])
@pytest.mark.parametrize("kind", PENALTIES)
def test_problems_too_large_to_factor_at_once(kind, loss, layout):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((250, 300)) * (rng.random((250, 300)) < 0.05)
    b = A[:, :40].sum(axis=1) + rng.standard_normal(250)
    A[:, 0] += 1e6
    b, blocks = b if loss == "quadratic" else np.sign(b), random_blocks(kind, 300, rng)
    given = scipy.sparse.csc_array(A) if layout == "sparse" else np.array(A, order=layout)
    result = solve(given, b, blocks.at(0.3), loss=loss, intercept=True)
    assert_optimal(result, A, b, blocks, loss, intercept=True)


@pytest.mark.parametrize("kind", ["chain", "graph", "overlap"])
def test_sparse_factors(kind, monkeypatch):
    monkeypatch.setattr(primal_dual.newton.preconditioners, "_LARGEST_DENSE", 0)
    rng = np.random.default_rng(0)
    A = np.diag(10 ** rng.uniform(-1, 1, 400)) @ (np.eye(400) + 0.99 * np.eye(400, k=1))
    b, blocks = rng.standard_normal(400).cumsum(), random_blocks(kind, 400, rng)
    for given in (scipy.sparse.csr_array(A), A):
        assert_optimal(solve(given, b, blocks.at(1), intercept=True), A, b, blocks, intercept=True)


@pytest.mark.parametrize("kind", ["l1", "chain"])
def test_uncentred_columns_with_no_intercept_and_no_dense_factor(kind, monkeypatch):
    monkeypatch.setattr(primal_dual.newton.preconditioners, "_LARGEST_DENSE", 0)
    rng = np.random.default_rng(0)
    A, b = FLAWS["uncentred"](rng.standard_normal((900, 300)), rng), rng.standard_normal(900)
    blocks = random_blocks(kind, 300, rng)
    assert_optimal(solve(A, b, blocks.at(0.3), maxiter=100), A, b, blocks)


@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("name", ["diabetes", "wine", "breast_cancer"])
def test_raw_data_sets_match_scikit_learn(name, intercept):
    load = getattr(need("sklearn.datasets"), f"load_{name}")
    A, b = load(return_X_y=True, **({"scaled": False} if name == "diabetes" else {}))
    lasso = need("sklearn.linear_model").LassoLars(0.01, fit_intercept=intercept).fit(A, b)
    result = solve(A, b, L1(0.01 * len(b)), intercept=intercept)
    assert result.success
    np.testing.assert_allclose(result.x, lasso.coef_, rtol=1e-6)
    assert result.intercept == pytest.approx(lasso.intercept_)

    labels = np.where(b > b.mean(), 1.0, -1.0)
    for kind in PENALTIES:
        blocks = random_blocks(kind, A.shape[1], np.random.default_rng(0))
        result = solve(A, labels, blocks.at(1), loss="logistic", intercept=intercept)
        assert_optimal(result, A, labels, blocks, "logistic", intercept)


@pytest.mark.parametrize("seed", range(4))
def test_jumps_are_those_of_the_exact_denoising(seed):
    rng = np.random.default_rng(seed)
    signal = np.repeat(rng.standard_normal(10), 25) + 0.3 * rng.standard_normal(250)
    exact, jumps = total_variation(signal, 3.0)
    result = solve(scipy.sparse.eye_array(250), signal, GraphFusedLasso(3, chain(250)))
    np.testing.assert_allclose(result.x, exact, atol=1e-9)
    assert result.zero_blocks.tolist() == np.flatnonzero(~jumps).tolist()
    assert (np.diff(result.x) != 0).tolist() == jumps.tolist()


@pytest.mark.parametrize(("lam", "level"), [(10, 0), (100, 0), (100, 1e6), (1e9, 0)])
def test_long_flat_stretches(lam, level):
    rng = np.random.default_rng(0)
    signal = level + np.repeat(rng.standard_normal(10), 1000) + 0.3 * rng.standard_normal(10_000)
    result = solve(scipy.sparse.eye_array(10_000), signal, GraphFusedLasso(lam, chain(10_000)))
    assert result.success
    tension, jumps = np.cumsum(result.x - signal), np.sign(np.diff(result.x))
    assert abs(tension[-1]) < 1e-5
    assert abs(tension).max() < lam + 1e-5
    np.testing.assert_allclose(tension[:-1][jumps != 0], lam * jumps[jumps != 0], atol=1e-5)


def test_a_variable_on_the_verge_of_entering():
    for margin, is_zero in [(1e-8, False), (-1e-8, True)]:
        result = solve([[1, 0.6], [0, 0.8]], [5, (0.4 + margin) / 0.8], L1(1))
        assert (result.success, result.x[1] == 0) == (True, is_zero)


def test_a_wide_fused_lasso_takes_few_steps():
    rng = np.random.default_rng(0)
    A = rng.standard_normal((250, 2_000))
    b = A @ np.repeat(rng.standard_normal(20), 100) + rng.standard_normal(250)
    assert solve(A, b, GraphFusedLasso(25, chain(2_000), l1_weight=0.1), maxiter=150).success


def test_a_data_frame_with_mixed_columns():
    pandas = need("pandas")
    frame = pandas.DataFrame({"size": [1.5, 2, 4, 3], "rooms": [1, 3, 2, 2], "town": list("abab")})
    frame, b = pandas.get_dummies(frame), pandas.Series([1.0, 5, 2, 7])
    expected = solve(frame.to_numpy("float64"), b, L1(0.1), intercept=True)
    for given in (frame, frame.convert_dtypes()):
        assert solve(given, b, L1(0.1), intercept=True).x.tolist() == expected.x.tolist()
    with pytest.raises(TypeError, match="A's column 'town' has dtype"):
        solve(frame.assign(town=list("1212")), b, L1(0.1))


def test_a_large_level_in_b_hides_no_error():
    rng = np.random.default_rng(0)
    A = np.c_[rng.standard_normal((50, 3)), np.ones(50)]
    b = A[:, 0] + rng.standard_normal(50)
    penalty = L1(2, weights=[1, 1, 1, 0])
    np.testing.assert_allclose(
        solve(A, b + 1e9, penalty).x[:3], solve(A, b, penalty).x[:3], atol=1e-5
    )


@pytest.mark.parametrize("kind", PENALTIES)
@pytest.mark.parametrize("method", ["auto", "nested", "restarted", "fb"])
def test_the_intercept_is_not_penalised(kind, method):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((60, 6))
    A, b = A - A.mean(axis=0), 152 + A[:, 0] + rng.standard_normal(60)
    blocks = random_blocks(kind, 6, rng, free_share=0.2)
    exact = solve(A, b, blocks.at(20), intercept=True)
    result = solve(A, b, blocks.at(20), intercept=True, method=method, tol=1e-9)
    assert result.success
    assert (result.intercept, result.fun) == pytest.approx((b.mean(), exact.fun))
    assert (result.x.shape, result.dual.shape) == (exact.x.shape, exact.dual.shape)
    assert solve(A, b, blocks.at(20), intercept=True, method=method, warm_start=exact).nit == 0


@pytest.mark.parametrize("mask", ["samples", "features", "elements"])
def test_the_stochastic_method_fits_an_intercept(mask):
    options = {"method": "stochastic", "mask": mask, "keep": 0.9, "seed": 0, "maxiter": 300}
    A, b = LOGISTIC.A - LOGISTIC.A.mean(axis=0), LOGISTIC.b + 9
    assert solve(A, b, L1(5), intercept=True, **options).intercept == pytest.approx(b.mean(), 0.1)


def test_weights_replace_the_defaults():
    b = np.array([3.0, 4.0, 5.0])
    np.testing.assert_allclose(solve(np.eye(3), b, L1(2, weights=[2, 1, 0])).x, [0, 2, 5])
    groups = GroupLasso(2, [[0, 1], [2]], weights=[1.25, 3])
    np.testing.assert_allclose(solve(np.eye(3), b, groups).x, [1.5, 2, 0])
    graph = GraphFusedLasso(1, chain(3), l1_weight=0.5, weights=[9, 0, 0, 0, 4])
    np.testing.assert_allclose(solve(np.eye(3), b, graph).x, [3.5, 3.5, 3])
    assert repr(groups) == "GroupLasso(2.0, <2 groups>, weights=<2 weights>)"


@pytest.mark.parametrize("p", [1, 3, 200])
@pytest.mark.parametrize("loss", ["quadratic", "logistic"])
@pytest.mark.parametrize("intercept", [False, True])
@pytest.mark.parametrize("fill", [0.0, 1.0])
def test_nothing_to_learn_from(p, loss, intercept, fill):
    A, b = np.full((4, p), fill), [1, -1, 1, -1]
    for tol in (0, 1e-6):
        result = solve(A, b, L1(1), loss=loss, intercept=intercept, tol=tol, x0=np.ones(p))
        assert result.success or not tol
        assert (result.x.any(), len(result.zero_blocks)) == (False, p)


def test_free_variables_that_fit_exactly():
    weights = np.arange(LASSO.p) < 5
    result = solve(LASSO.A * np.logspace(-2, 2, LASSO.p), LASSO.b, L1(1, weights=weights))
    assert result.success
    assert result.fun < 1e-18
    assert result.zero_blocks.tolist() == list(range(5))


def test_running_out_stopping_and_stalling():
    short = OVERLAP.solve(maxiter=2)
    assert (short.status, short.nit, short.method) == (SolverStatus.OUT_OF_BUDGET, 2, "newton")
    assert short.fun == pytest.approx((1 + OVERLAP.gap(short)) * OVERLAP.objective)
    assert OVERLAP.solve(warm_start=short).success
    states = []

    def stop(state):
        states.append(state)
        if state.step == 3:
            raise StopIteration

    stopped = FUSED.solve(callback=stop, check_every=2)
    assert (stopped.status, stopped.nit) == (SolverStatus.STOPPED, 3)
    assert [(state.step, state.fun is None) for state in states] == [
        (1, True),
        (2, False),
        (3, True),
    ]
    assert LATENT.solve(tol=0).nit < 200
    assert LASSO.solve(x0=np.full(LASSO.p, 1e200)).status is SolverStatus.NON_FINITE


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("shape", "order"), [((20_000, 100), "C"), ((800, 5_000), "F")])
def test_a_is_not_copied(shape, order, dtype):
    rng = np.random.default_rng(0)
    A = np.array(rng.standard_normal(shape) + 100, dtype, order=order)
    b = A[:, :5].sum(axis=1)
    assert peak_bytes(lambda: solve(A, b, L1(shape[0] / 5), intercept=True)) < 0.6 * A.nbytes


def test_a_well_conditioned_sparse_problem_forms_no_gram_matrix():
    rng = np.random.default_rng(0)
    A = scipy.sparse.random_array((10_000, 6_000), density=0.005, format="csr", random_state=rng)
    A.data -= 0.5
    b = A @ rng.standard_normal(6_000)
    assert peak_bytes(lambda: solve(A, b, L1(0.5))) < 10 * A.data.nbytes


def test_pickles_without_the_newer_fields_open():
    result, penalty = LASSO.solve(), L1(LASSO.lam)
    for name in ("intercept", "lam"):
        del vars(result)[name]
    assert set(vars(penalty)) == {"_lam"}
    result, penalty = pickle.loads(pickle.dumps((result, penalty)))
    assert solve(LASSO.A, LASSO.b, penalty, warm_start=result).nit == 0
    assert "intercept=0.0" in repr(result)
