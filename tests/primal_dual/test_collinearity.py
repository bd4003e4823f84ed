"""The default method on columns that nearly cancel, against exact rational arithmetic."""

from fractions import Fraction

import numpy as np
import pytest
import scipy.sparse

from fastopt import SolverStatus
from fastopt.primal_dual import L1, GraphFusedLasso, GroupLasso, LatentGroupLasso, path, solve
from tests.support.optional import need

N, NOW = 40, 1.7e9
exact = np.vectorize(Fraction, otypes=[object])


def least_squares(A, b):
    """The least ½‖Ax − b‖², by elimination."""
    columns = exact(np.c_[A, b])
    gram = columns.T @ columns
    for k in range(A.shape[1]):
        gram = gram - np.outer(gram[:, k], gram[k]) / gram[k, k]
    return float(gram[-1, -1] / 2)


DESIGNS = {
    "ones": lambda u, v, d: np.c_[np.ones(N), NOW * (1 + d * v)],
    "dummies": lambda u, v, d: np.c_[np.eye(2)[np.arange(N) % 2], NOW * (1 + d * v)],
    "two clocks": lambda u, v, d: NOW * (1 + d * np.c_[u, v]),
    "twins": lambda u, v, d: np.c_[u, u + d * v],
}


@pytest.mark.parametrize("closeness", [1e-9, 1e-11, 1e-12, 2e-13])
@pytest.mark.parametrize(
    ("design", "convert", "intercept"),
    [
        *((design, np.asarray, False) for design in DESIGNS),
        ("twins", np.asarray, True),
        ("twins", scipy.sparse.csr_array, True),
    ],
)
def test_fun_is_true_and_a_success_is_the_minimum(design, convert, intercept, closeness):
    u, v, noise = np.random.default_rng(0).standard_normal((3, N))
    A = DESIGNS[design](u, v, closeness)
    least = least_squares(np.c_[A, np.ones(N)] if intercept else A, noise)
    result = solve(convert(A), noise, L1(1e-30), intercept=intercept)
    residuals = exact(A) @ exact(result.x) + Fraction(result.intercept) - exact(noise)
    assert result.fun == pytest.approx(float(residuals @ residuals / 2), rel=1e-9)
    if result.success:
        assert result.fun == pytest.approx(least, rel=1e-6)
    else:
        assert result.status is SolverStatus.STALLED
        assert closeness < 1e-11


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("loss", ["quadratic", "logistic"])
@pytest.mark.parametrize(
    ("by_hand", "beside_intercept"),
    [
        (L1(0), L1(0)),
        (L1(1e-4, weights=[1, 1, 0]), L1(1e-4)),
        (GroupLasso(1e-4, [[0, 1]]),) * 2,
        (GraphFusedLasso(1e-4, [(0, 1)]),) * 2,
        (LatentGroupLasso(1e-4, [[2], [0, 1]], weights=[0, 2**0.5]), GroupLasso(1e-4, [[0, 1]])),
    ],
)
def test_a_free_constant_column_is_an_intercept(by_hand, beside_intercept, loss, convert):
    u, v, noise = np.random.default_rng(0).standard_normal((3, N))
    A, b = np.c_[u, NOW + 3e-4 * v], 5 * (u + v + noise > 0) / (1 if loss == "quadratic" else 5)
    expected = solve(A, b, beside_intercept, loss=loss, intercept=True)
    given = convert(np.c_[A, np.full(N, -2.0)])
    found = solve(given, b, by_hand, loss=loss)
    assert (found.success, found.intercept) == (True, 0)
    assert found.fun == pytest.approx(expected.fun, rel=1e-9)
    np.testing.assert_allclose(found.x, [*expected.x, expected.intercept / -2], rtol=1e-6)
    assert not found.zero_blocks.size
    start = solve(given, b, by_hand, loss=loss, warm_start=found, maxiter=0)
    assert start.fun == pytest.approx(found.fun, rel=1e-6)


def test_a_constant_column_among_many_on_a_path():
    rng = np.random.default_rng(0)
    A = rng.standard_normal((700, 150))
    b, penalty = 9 + A[:, 0] + rng.standard_normal(700), L1(1, weights=np.arange(151) < 150)
    by_hand = path(np.c_[A, np.full(700, 1e9)], b, penalty, n_lams=3)
    for found, expected in zip(by_hand, path(A, b, L1(1), intercept=True, n_lams=3), strict=True):
        assert found.success
        assert (found.lam, 1e9 * found.x[-1]) == pytest.approx((expected.lam, expected.intercept))
        np.testing.assert_allclose(found.x[:-1], expected.x, atol=1e-7)


@pytest.mark.parametrize("intercept", [False, True])
def test_a_rounded_total_of_other_columns_is_merely_collinear(intercept):
    rng = np.random.default_rng(0)
    A, b = 2000 + rng.standard_normal((500, 3)), rng.standard_normal(500)
    result = solve(np.c_[A, A.sum(axis=1)], b, L1(0), intercept=intercept)
    assert result.success
    assert result.fun == pytest.approx(solve(A, b, L1(0), intercept=intercept).fun)


@pytest.mark.parametrize("closeness", [1e-4, 1e-7, 1e-8, 1e-9, 1e-11])
def test_nearly_collinear_columns_give_no_false_success(closeness):
    u, v = np.random.default_rng(0).standard_normal((2, 100))
    result = solve(np.c_[u, u + closeness * v], u + v, L1(1e-3 * closeness))
    assert result.success or (closeness < 1e-8 and result.status is SolverStatus.STALLED)
    assert not result.success or result.fun <= 2e-3  # At x = (1 − 1/closeness, 1/closeness).


@pytest.mark.parametrize("offset", [1e3, 1e6, 1.7e9, 1.7e12, 1e13, 1e15])
def test_timestamps(offset):
    u, v = np.random.default_rng(0).standard_normal((2, 100))
    stamps, b = offset + v, v + 0.1 * u
    line = np.polyfit(stamps - offset, b, 1, full=True)
    slope, least = line[0][0], line[1][0] / 2
    fitted = solve(stamps[:, None], b, L1(1e-9), intercept=True)
    assert fitted.success
    assert (fitted.x[0], fitted.fun) == pytest.approx((slope, least))
    by_hand = solve(np.c_[np.ones(100), stamps], b, L1(1e-3 / offset))
    assert by_hand.success or (offset > 2e9 and by_hand.status is SolverStatus.STALLED)
    assert not by_hand.success or by_hand.fun <= least + 1.1e-3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("loss", ["quadratic", "logistic"])
@pytest.mark.parametrize("lam", [0, 1])
def test_free_dummies_beside_an_intercept_stay_small(lam, loss, dtype):
    A, b = need("sklearn.datasets").load_diabetes(return_X_y=True, scaled=False)
    A, b = (
        np.c_[A, np.eye(3)[np.arange(442) % 3]].astype(dtype),
        b > 140 if loss != "quadratic" else b,
    )
    full, dropped = (
        solve(A[:, :p], b, L1(lam, weights=np.arange(p) < 2), loss=loss, intercept=True)
        for p in (13, 12)
    )
    assert full.success
    assert full.fun == pytest.approx(dropped.fun, rel=1e-9)
    assert abs(full.x).max() < 2 * abs(dropped.x).max()
