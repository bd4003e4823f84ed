"""Paths of strengths."""

import numpy as np
import pytest

from fastopt.primal_dual import L1, GraphFusedLasso, path, solve
from tests.primal_dual.oracles import PENALTIES, assert_optimal, random_blocks
from tests.primal_dual.problems import LASSO
from tests.support.optional import need


@pytest.mark.parametrize(("p", "intercept", "free_share"), [(12, True, 0.2), (150, False, 0)])
@pytest.mark.parametrize("loss", ["quadratic", "logistic"])
@pytest.mark.parametrize("kind", PENALTIES)
def test_a_path_begins_where_the_last_block_vanishes(kind, loss, p, intercept, free_share):
    rng = np.random.default_rng(0)
    A = rng.standard_normal((60, p))
    b = A[:, :4].sum(axis=1) + 2 * rng.standard_normal(60) + 1
    A, b = (A + 1) * 10 ** rng.uniform(-1, 1, p), b if loss == "quadratic" else np.sign(b)
    blocks, options = (
        random_blocks(kind, p, rng, free_share),
        {"loss": loss, "intercept": intercept},
    )
    results = path(A, b, blocks.at(1), n_lams=6, **options)
    lams = [result.lam for result in results]
    np.testing.assert_allclose(lams, lams[0] * np.geomspace(1, 1e-2 if p > 60 else 1e-3, 6))
    for result in results:
        assert_optimal(result, A, b, blocks, loss, intercept)
    assert blocks.weights @ blocks.norms(results[0]) == 0
    assert blocks.weights @ blocks.norms(solve(A, b, blocks.at(0.9999 * lams[0]), **options)) > 0


def test_the_default_lasso_path_is_scikit_learns():
    A, b = need("sklearn.datasets").load_diabetes(return_X_y=True)
    alphas, coefficients, _ = need("sklearn.linear_model").lasso_path(
        A, b - b.mean(), tol=1e-14, max_iter=100_000
    )
    results = path(A, b, L1(7), intercept=True)
    assert all(result.success for result in results)
    np.testing.assert_allclose([result.lam for result in results], len(b) * alphas)
    np.testing.assert_allclose([result.x for result in results], coefficients.T, atol=1e-5)
    assert sum(result.nit == 0 for result in results) > 60  # Between kinks, the line is exact.


def test_a_chain_begins_at_its_largest_partial_sum():
    signal = np.random.default_rng(0).standard_normal(300)
    edges = [(i, i + 1) for i in range(299)]
    (first,) = path(np.eye(300), signal, GraphFusedLasso(1, edges), n_lams=1)
    assert first.lam == pytest.approx(abs(np.cumsum(signal - signal.mean())).max(), rel=1e-5)
    np.testing.assert_allclose(first.x, signal.mean())


def test_strengths_come_back_in_the_order_given():
    lams, penalty = [2.0, 30.0, 0.0, 2.0, 9.0], L1(123)
    A = LASSO.A[:, :20]
    for lam, result in zip(lams, path(A, LASSO.b, penalty, lams=lams), strict=True):
        assert (result.lam, result.success) == (lam, True)
        np.testing.assert_allclose(result.x, solve(A, LASSO.b, L1(lam)).x, atol=1e-8)
    assert penalty.lam == 123
    assert path(A, LASSO.b, penalty, lams=[]) == []


@pytest.mark.parametrize("penalty", [L1(1), L1(1, weights=[0] * 3), GraphFusedLasso(1, [(0, 1)])])
def test_constant_targets_need_no_strength(penalty):
    results = path(LASSO.A[:, :3], np.full(len(LASSO.b), 2.5), penalty, intercept=True, n_lams=2)
    assert [(r.lam, r.success, r.intercept, r.x.any()) for r in results] == [
        (0, True, 2.5, False)
    ] * 2


def test_each_result_has_its_own_status_and_arrays():
    results = path(LASSO.A, LASSO.b, L1(1), n_lams=3, maxiter=1)
    assert [result.success for result in results] == [True, False, False]
    assert not np.shares_memory(results[1].x, results[2].x)
