"""The stochastic method, and the estimates that it rests on."""

import numpy as np
import pytest
import scipy.sparse

from fastopt import SolverStatus
from fastopt.primal_dual.methods.masks import Masked, Masks
from fastopt.primal_dual.methods.stochastic import Stochastic
from tests.primal_dual.problems import FUSED, LASSO, LATENT, LOGISTIC, OVERLAP, problem_of

DRAWS = 400
OPERATORS = {
    "dense": lambda: problem_of(LASSO).A,
    "sparse": lambda: problem_of(FUSED).D,
    "identity": lambda: problem_of(LASSO).D,
    "latent": lambda: problem_of(LATENT).A,
}


def masks(keep, seed=0):
    return Masks(keep, np.random.SeedSequence(seed))


def assert_unbiased_and_noisy(estimate, exact):
    draws = np.array([estimate() for _ in range(DRAWS)])
    spread = draws.std(axis=0, ddof=1)
    assert (spread > 1e-3 * abs(exact)).all()
    assert (abs(draws.mean(axis=0) - exact) <= 4.5 * spread / np.sqrt(DRAWS)).all()


def test_masks_keep_their_share_independently():
    draw = masks(0.2)
    first, second = draw(np.arange(100_000)), draw(np.arange(100_000))
    assert set(first) == {0, 5}
    assert first.mean() == pytest.approx(1, abs=0.025)
    assert abs(np.corrcoef([first[1:], first[:-1], second[1:]]) - np.eye(3)).max() < 0.015


def test_a_factor_depends_on_its_index_and_not_on_its_place():
    picked = np.array([7, 3, 90, 41, 12, 55, 60, 61])
    np.testing.assert_array_equal(masks(0.5)(picked), masks(0.5)(np.arange(100))[picked])


@pytest.mark.parametrize("kind", OPERATORS)
@pytest.mark.parametrize("by", ["rows", "columns", "elements"])
def test_masked_products(kind, by):
    M, rng = OPERATORS[kind](), np.random.default_rng(0)
    x, y = rng.standard_normal(M.columns.total), rng.standard_normal(M.rows.total)
    masked = Masked(M, by, masks(0.4))
    assert_unbiased_and_noisy(lambda: masked.apply(x), M.apply(x))
    assert_unbiased_and_noisy(lambda: masked.adjoint(y), M.adjoint(y))

    # With one and the same mask, the two are each other's adjoint.
    forward, backward = Masked(M, by, masks(0.4)).apply(x), Masked(M, by, masks(0.4)).adjoint(y)
    assert forward @ y == pytest.approx(x @ backward)

    whole = Masked(M, by, masks(1.0))
    np.testing.assert_allclose(whole.apply(x), M.apply(x), atol=1e-12)
    np.testing.assert_allclose(whole.adjoint(y), M.adjoint(y), atol=1e-12)


@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(
    ("reference", "mask"),
    [(LOGISTIC, "samples"), (LASSO, "samples"), (LASSO, "features"), (LASSO, "elements")],
)
def test_gradient_estimates(reference, mask, layout):
    problem = problem_of(reference, layout(reference.A))
    oracles = Stochastic(mask=mask, seed=1).oracles(problem)
    x = np.random.default_rng(0).standard_normal(reference.p)
    assert_unbiased_and_noisy(lambda: oracles.gradient(x), problem.gradient(x))


@pytest.mark.parametrize("mask", ["features", "elements"])
def test_biased_masks_are_refused(mask):
    with pytest.raises(ValueError, match="biased gradient unless the loss is quadratic"):
        LOGISTIC.solve(method="stochastic", mask=mask)


@pytest.mark.parametrize(
    ("reference", "known_gap"),
    [(LASSO, 1e-1), (OVERLAP, 2e-2), (LATENT, 4e-2), (FUSED, 1e-2), (LOGISTIC, 5e-3)],
)
def test_a_thousand_steps_come_near_the_known_gap(reference, known_gap):
    runs = [reference.solve(method="stochastic", maxiter=1000, seed=seed) for seed in range(3)]
    assert {(run.nit, run.status) for run in runs} == {(1000, SolverStatus.OUT_OF_BUDGET)}
    assert np.median([reference.gap(run) for run in runs]) <= 2.5 * known_gap


@pytest.mark.parametrize(
    "options",
    [
        {"bounded": False},
        {"preset": "midpoint", "penalty_keep": 0.8, "penalty_mask": "rows"},
        {"preset": "loris-verhoeven", "mask": "features"},
        {"preset": "condat-vu", "mask": "elements"},
    ],
    ids=str,
)
def test_every_variant_gains_with_its_horizon(options):
    short, long = (
        OVERLAP.gap(OVERLAP.solve(method="stochastic", maxiter=n, seed=0, keep=0.5, **options))
        for n in (50, 2000)
    )
    assert 0 < long < short / 3


def test_the_seed_decides_the_run():
    def run(seed, **keywords):
        return LASSO.solve(method="stochastic", maxiter=20, seed=seed, **keywords).x

    np.testing.assert_array_equal(run(1), run(1, check_every=3))
    assert (run(1) != run(2)).any()
    assert (run(None) != run(None)).any()


def test_a_draw_may_keep_no_sample():
    result = LASSO.solve(method="stochastic", keep=0.001, maxiter=1, seed=0)
    assert np.isfinite(result.x).all()
