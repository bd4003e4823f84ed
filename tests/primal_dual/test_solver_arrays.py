"""`solve` on every back end, and on every kind of array."""

import numpy as np
import pytest
import scipy.sparse

import fastopt
from fastopt import primal_dual
from tests.primal_dual.problems import FUSED, LASSO, LATENT, LOGISTIC, NAMES, OVERLAP, REFERENCES
from tests.support.backends import only
from tests.support.layouts import read_only
from tests.support.optional import need

on_a_device = only("cuda-forwards", "cuda-card")


def assert_same(backend, found, expected):
    for name in ("x", "dual"):
        array = backend.host(getattr(found, name))
        assert array.dtype == expected.x.dtype
        np.testing.assert_allclose(array, getattr(expected, name), rtol=1e-6, atol=1e-9)
    assert found.fun == pytest.approx(expected.fun, rel=1e-11)
    assert found.zero_blocks.tolist() == expected.zero_blocks.tolist()


@pytest.mark.parametrize(
    ("reference", "dtype", "sparse", "keywords"),
    [
        (LASSO, "float32", False, {"method": "fb"}),
        (OVERLAP, "float64", False, {"method": "nested"}),
        (LATENT, "float64", True, {"method": "fbf"}),
        (FUSED, "float32", True, {"method": "restarted"}),
        (LOGISTIC, "float64", False, {"method": "stochastic", "seed": 0, "penalty_keep": 0.5}),
        (LASSO, "float64", False, {"method": "stochastic", "seed": 0, "mask": "elements"}),
    ],
)
def test_back_ends_take_the_same_steps(backend, reference, dtype, sparse, keywords):
    A = reference.A.astype(dtype)
    there = backend.sparse(scipy.sparse.csr_matrix(A)) if sparse else backend.array(A)
    found = reference.solve(there, backend.array(reference.b), maxiter=12, **keywords)
    with fastopt.use_backend("generic"):
        assert_same(backend, found, reference.solve(A, maxiter=12, **keywords))


@only("generic", "cuda-generic", "cuda-card")
@pytest.mark.parametrize("reference", REFERENCES, ids=NAMES)
def test_back_ends_reach_the_optimum(backend, reference):
    result = reference.solve(backend.array(reference.A), backend.array(reference.b))
    assert result.success
    assert result.fun == pytest.approx(reference.objective, rel=1e-6)
    assert result.zero_blocks.tolist() == reference.zero_blocks


@only("cuda-forwards")
def test_the_host_waits_only_at_checks(backend):
    A, b = backend.array(OVERLAP.A), backend.array(OVERLAP.b)
    waits = []
    for steps in (1, 9):
        with backend.counting() as counts:
            OVERLAP.solve(A, b, method="restarted", maxiter=steps)
        waits.append(counts.waits)
    assert waits[0] == waits[1] > 0


@on_a_device
def test_starts_states_and_faults_on_a_device(backend):
    A, b, states = backend.array(LATENT.A), backend.array(LATENT.b), []
    first = LATENT.solve(A, b, x0=backend.array(LATENT.x), maxiter=2, callback=states.append)
    again = LATENT.solve(A, b, warm_start=first, maxiter=0)
    np.testing.assert_array_equal(backend.host(again.x), backend.host(states[-1].x))
    with pytest.raises(ValueError, match="b is on the host, but A is on cuda:0"):
        LATENT.solve(A, LATENT.b)
    A[3, 5] = np.nan
    with pytest.raises(ValueError, match=r"A\[3, 5\] is nan"):
        LATENT.solve(A, b)


@only("generic", "cuda-generic", "cuda-forwards", "cuda-card")
@pytest.mark.parametrize("layout", ["C", "F", "sparse"])
def test_a_path_with_an_intercept_on_every_back_end(backend, layout):
    rng = np.random.default_rng(0)
    A = np.array(rng.standard_normal((700, 100)), order="F" if layout == "F" else "C")
    A[abs(A) < (2.5 if layout == "sparse" else 0)] = 0
    b = A[:, :4].sum(axis=1) + rng.standard_normal(700)
    A[:, 0] += 1e9
    penalty = primal_dual.L1(1, weights=np.arange(100) > 0)
    there = backend.sparse(scipy.sparse.csr_matrix(A)) if layout == "sparse" else backend.array(A)
    options = {"lams": [20.0], "intercept": True}
    (found,) = primal_dual.path(there, backend.array(b), penalty, **options)
    (expected,) = primal_dual.path(A, b, penalty, **options)
    assert found.success
    np.testing.assert_allclose(backend.host(found.x), expected.x, atol=1e-8)
    assert found.intercept == pytest.approx(expected.intercept)


def with_duplicates(A):
    """Each element stored as two halves, in falling order of column."""
    n, p = A.shape
    parts = np.tile(A[:, ::-1] / 2, 2).ravel(), np.tile(np.arange(p)[::-1], 2 * n)
    return scipy.sparse.csr_array((*parts, 2 * p * np.arange(n + 1)), shape=A.shape)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        np.ndarray.tolist,
        read_only,
        lambda A: np.repeat(A, 2, axis=1)[:, ::2],
        lambda A: A[::-1].copy()[::-1],
        scipy.sparse.csr_array,
        scipy.sparse.csc_matrix,
        scipy.sparse.coo_array,
        scipy.sparse.dok_array,
        with_duplicates,
    ],
)
@pytest.mark.parametrize("method", ["auto", "restarted"])
def test_any_layout_gives_the_same_result(convert, method):
    result = OVERLAP.solve(convert(OVERLAP.A), OVERLAP.b.tolist(), method=method, maxiter=30)
    np.testing.assert_allclose(
        result.x, OVERLAP.solve(method=method, maxiter=30).x, atol=1e-12, strict=True
    )


def test_the_users_sparse_matrix_is_left_alone():
    A = with_duplicates(LASSO.A)
    LASSO.solve(A, maxiter=1)
    np.testing.assert_array_equal(A.indices, with_duplicates(LASSO.A).indices)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("dtype", ["int8", "bool"])
def test_whole_numbers_become_float64(convert, dtype):
    result = primal_dual.solve(convert(np.eye(2, dtype=dtype)), [3, 0], primal_dual.L1(1))
    np.testing.assert_allclose(result.x, np.array([2.0, 0.0]), atol=1e-4, strict=True)


def test_float32_data_may_be_huge():
    A, b = (LASSO.A * 1e30).astype("float32"), (LASSO.b * 1e30).astype("float32")
    result = primal_dual.solve(A, b, primal_dual.L1(LASSO.lam * 1e60), maxiter=0)
    assert result.fun == pytest.approx(LASSO.objective_at_zero * 1e60)
    result = primal_dual.solve(A, LASSO.b, primal_dual.L1(LASSO.lam * 1e30))
    np.testing.assert_allclose(result.x * 1e30, LASSO.x, atol=1e-3)


@pytest.mark.parametrize("labels", [LOGISTIC.b > 0, (LOGISTIC.b > 0).astype(int)])
def test_labels_may_be_zero_and_one(labels):
    np.testing.assert_array_equal(LOGISTIC.solve(b=labels).x, LOGISTIC.solve().x)


def test_tensors_come_back_as_tensors():
    torch = need("torch")
    A, b = torch.tensor(LASSO.A, dtype=torch.float32, requires_grad=True), torch.tensor(LASSO.b)
    result = LASSO.solve(A, b)
    assert result.x.dtype == result.dual.dtype == torch.float32
    np.testing.assert_allclose(result.x.numpy(), LASSO.x, atol=1e-3)
    assert LASSO.solve(A, b, warm_start=result, tol=1e-4).nit == 0
