"""Bad input gets an error that names it."""

import numpy as np
import pytest
import scipy.sparse

from fastopt.primal_dual import L1, GraphFusedLasso, GroupLasso, LatentGroupLasso, path, solve
from tests.primal_dual.problems import LASSO, OVERLAP

A, B = np.arange(12.0).reshape(4, 3), np.array([1.0, -1.0, 1.0, 1.0])


def spoiled(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def sparse_with_a_wild_index():
    matrix = scipy.sparse.csr_array(A)
    matrix.indices[0] = 99
    return matrix


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"A": spoiled(A, (2, 1), np.nan)}, ValueError, r"A\[2, 1\] is nan"),
        ({"A": np.asfortranarray(spoiled(A, (0, 2), np.inf))}, ValueError, r"A\[0, 2\] is inf"),
        ({"A": scipy.sparse.csc_array(spoiled(A, (3, 0), np.nan))}, ValueError, r"A\[3, 0\] is"),
        ({"A": sparse_with_a_wild_index()}, ValueError, "A is not a valid sparse matrix"),
        ({"A": A[0]}, ValueError, r"A has shape \(3,\); it must be a matrix"),
        ({"A": A[:, :0]}, ValueError, "non-zero size"),
        ({"A": A * 1j}, TypeError, "A has dtype complex"),
        ({"A": scipy.sparse.csr_array(A * 1j)}, TypeError, "A has dtype complex"),
        ({"A": np.ma.masked_array(A)}, TypeError, "A is a masked array"),
        ({"A": "data.csv"}, TypeError, "A must be an array"),
        ({"A": A * 1e200}, ValueError, "rescale"),
        ({"A": A * 1e-200}, ValueError, "rescale"),
        ({"b": B * 1e200}, ValueError, "rescale"),
        ({"b": spoiled(B, 3, np.nan)}, ValueError, r"b\[3\] is nan"),
        ({"b": B[:3]}, ValueError, r"b has shape \(3,\); it must have shape \(4,\)"),
        ({"b": B[:, None]}, ValueError, r"b has shape \(4, 1\)"),
        ({"b": [1, 2, 1, 2], "loss": "logistic"}, ValueError, r"b\[1\] is 2; the logistic"),
        ({"b": [1, -1, 0, 1], "loss": "logistic"}, ValueError, r"b\[2\] is 0; the logistic"),
        ({"penalty": 0.1}, TypeError, "penalty must be made by L1"),
        ({"penalty": L1}, TypeError, "penalty must be made by L1"),
        ({"penalty": GroupLasso(1, [[0], [1, 3]])}, ValueError, r"groups\[1\] has index 3, but"),
        ({"penalty": LatentGroupLasso(1, [[3]])}, ValueError, r"groups\[0\] has index 3, but"),
        ({"penalty": GraphFusedLasso(1, [(0, 1), (1, 7)])}, ValueError, r"edges\[1\] has index 7"),
        ({"penalty": L1(1e200)}, ValueError, "lam"),
        ({"penalty": L1(1, weights=[1, 1])}, ValueError, "weights has 2 entries; it must have 3"),
        (
            {"penalty": GraphFusedLasso(1, [(0, 1)], l1_weight=1, weights=[1])},
            ValueError,
            "must have 4, one for each edge and then each column",
        ),
        ({"intercept": 1.5}, TypeError, "intercept must be"),
        ({"loss": "huber"}, ValueError, "loss must be one of"),
        ({"method": "admm"}, ValueError, "method must be one of"),
        ({"tol": float("nan")}, ValueError, "tol must be"),
        ({"maxiter": 1e3}, TypeError, "maxiter must be an integer"),
        ({"check_every": 0}, ValueError, "check_every must be at least 1"),
        ({"callback": 3}, TypeError, "callback must be a function"),
        ({"workers": 4}, TypeError, "workers must be a Dask Client"),
        ({"x0": [0, np.inf, 0]}, ValueError, r"x0\[1\] is inf"),
        ({"x0": [0, 0]}, ValueError, "x0 has shape"),
        ({"warm_start": np.zeros(3)}, TypeError, "pass an array as x0"),
        ({"warm_start": np.zeros(3), "x0": np.zeros(3)}, ValueError, "pass only one"),
        ({"max_iter": 5}, TypeError, "unexpected keyword 'max_iter'"),
        ({"method": "fbf", "kappa": 0}, TypeError, "its options are alpha1, alpha2, tau, weight"),
        ({"method": "fb", "kappa": 1.5}, ValueError, "kappa must be"),
        ({"method": "fb", "tau": 0}, ValueError, "tau must be"),
        ({"method": "fbf", "alpha1": 0.2}, ValueError, "break the convergence condition"),
        ({"method": "accelerated", "preset": "x"}, ValueError, "preset must be one of"),
        ({"method": "accelerated", "q": 1}, ValueError, "q must be"),
        ({"method": "accelerated", "bounded": False, "r": 0.5}, ValueError, "r must .* below 0.5"),
        ({"method": "stochastic", "q": 0.5, "s": 0.4}, ValueError, "q must .* below 0.4"),
        ({"method": "stochastic", "r": 0.95}, ValueError, "r must .* below 0.9"),
        ({"method": "stochastic", "keep": 0}, ValueError, "keep must be"),
        ({"method": "stochastic", "seed": -1}, ValueError, "seed must be"),
    ],
)
def test_bad_arguments(keywords, error, message):
    with pytest.raises(error, match=message):
        solve(**{"A": A, "b": B, "penalty": L1(1), **keywords})


@pytest.mark.parametrize("kind", [GroupLasso, LatentGroupLasso])
@pytest.mark.parametrize(
    ("groups", "error", "message"),
    [
        ([], ValueError, "groups is empty"),
        ([[0], []], ValueError, r"groups\[1\] is empty"),
        ([[2, 0, 2]], ValueError, r"groups\[0\] lists index 2 more than once"),
        ([[0], [-1]], ValueError, r"groups\[1\] has index -1"),
        ([0, 0, 1], TypeError, r"groups\[0\] must be a list"),
        (np.array([0, 0, 1]), TypeError, r"groups\[0\] must be a list"),
        ([[0.0, 1.0]], TypeError, r"groups\[0\] must be a list of integer indices"),
        ([[True, False]], TypeError, r"groups\[0\] must be a list of integer indices"),
        ([[0, [1, 2]]], TypeError, r"groups\[0\] must be a list of integer indices"),
        ({(0, 1): 2.0}, TypeError, "groups must be a list"),
        (None, TypeError, "groups must be a list"),
    ],
)
def test_bad_groups(kind, groups, error, message):
    with pytest.raises(error, match=message):
        kind(1.0, groups)


@pytest.mark.parametrize(
    ("edges", "error", "message"),
    [
        ([(0, 1), (2, 2)], ValueError, r"edges\[1\] joins variable 2 to itself"),
        ([(0, 1), (1, 2, 3)], ValueError, r"edges\[1\] has 3 indices"),
        ([(0, 1), (-1, 2)], ValueError, r"edges\[1\] has index -1"),
        ([(0, 1), (1, 2.5)], TypeError, r"edges\[1\] must be a list of integer indices"),
        ((0, 1), TypeError, r"edges\[0\] must be a list"),
    ],
)
def test_bad_edges(edges, error, message):
    with pytest.raises(error, match=message):
        GraphFusedLasso(1.0, edges)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf")])
def test_bad_strengths(value):
    with pytest.raises(ValueError, match="lam must be"):
        L1(value)
    with pytest.raises(ValueError, match="lam must be"):
        L1(1).lam = value
    with pytest.raises(ValueError, match="l1_weight must be"):
        GraphFusedLasso(1, [(0, 1)], l1_weight=value)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        ([1, -1], ValueError, r"s\[1\] is -1"),
        ([np.nan, 1], ValueError, r"s\[0\] is nan"),
        ([1, np.inf], ValueError, r"s\[1\] is inf"),
        ([[1, 2]], TypeError, "must be a list of real numbers"),
        (["a", "b"], TypeError, "must be a list of real numbers"),
        ({1, 2}, TypeError, "must be a list of real numbers"),
        (3, TypeError, "must be a list"),
    ],
)
def test_bad_weights_and_lams(values, error, message):
    with pytest.raises(error, match=message):
        GroupLasso(1, [[0], [1, 2]], weights=values)
    with pytest.raises(error, match=message):
        path(A, B, L1(1), lams=values)


@pytest.mark.parametrize("keywords", [{"n_lams": 0}, {"lam_ratio": 0}, {"lam_ratio": 2}], ids=str)
def test_bad_grids(keywords):
    with pytest.raises(ValueError, match=f"{next(iter(keywords))} must be"):
        path(A, B, L1(1), **keywords)


def test_groups_and_edges_may_be_any_collection_and_are_copied():
    members = np.array([[0, 1], [1, 2]], "uint8")
    plain = solve(A, B, GroupLasso(1, [[0, 1], [1, 2]])).x
    penalties = [GroupLasso(1, members), GroupLasso(1, (g for g in [range(2), {1, 2}]))]
    chains = [GraphFusedLasso(1, members), GraphFusedLasso(1, zip([0, 1], [1, 2], strict=True))]
    members[:] = 0
    for penalty in penalties:
        np.testing.assert_array_equal(solve(A, B, penalty).x, plain)
    np.testing.assert_array_equal(*(solve(A, B, chain).x for chain in chains))


def test_a_warm_start_from_another_problem():
    with pytest.raises(ValueError, match=r"warm_start\.dual has shape"):
        solve(OVERLAP.A, OVERLAP.b, L1(1), warm_start=OVERLAP.solve(maxiter=0))


L = LASSO.norm_A**2


@pytest.mark.parametrize(
    ("method", "name", "fine", "too_long", "others"),
    [
        ("fb", "tau", 1.9 / L, 2 / L, {}),
        ("fb", "sigma", 0.45 * L, 0.5 * L, {"tau": 1 / L, "kappa": -1}),
        ("fb", "relaxation", 1.45, 1.5, {"tau": 1 / L}),
        ("fbf", "tau", 0.65 / (L + 1), 0.71 / (L + 1), {"weight": 1, "alpha1": 0, "alpha2": 0}),
    ],
)
def test_steps_that_break_the_convergence_condition(method, name, fine, too_long, others):
    assert LASSO.gap(LASSO.solve(method=method, maxiter=50, **{name: fine}, **others)) < 3
    with pytest.raises(ValueError, match=f"{name}=.* breaks the convergence condition"):
        LASSO.solve(method=method, maxiter=0, **{name: too_long}, **others)
