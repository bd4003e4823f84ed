"""Total variation on images and graphs, where the default method begins with dual ascent."""

import numpy as np
import pytest
import scipy.sparse

from fastopt import SolverStatus
from fastopt.primal_dual import GraphFusedLasso, path, solve
from fastopt.primal_dual.newton import denoising
from fastopt.primal_dual.newton.lagrangian import Lagrangian
from tests.primal_dual.oracles import Blocks, assert_optimal, random_blocks

PIXELS = np.arange(144).reshape(12, 12)
GRID = np.r_[
    np.c_[PIXELS[:, 1:].ravel(), PIXELS[:, :-1].ravel()],
    np.c_[PIXELS[1:].ravel(), PIXELS[:-1].ravel()],
]
IMAGE = (PIXELS % 12 > 4).ravel() + 0.3 * np.random.default_rng(0).standard_normal(144)


@pytest.mark.parametrize(("lam", "level"), [(0.02, 0), (0.3, 0), (0.3, 1e6), (2, 0)])
def test_an_image_needs_no_newton_step_and_has_the_same_jumps(lam, level, monkeypatch):
    penalty = GraphFusedLasso(lam, GRID)
    by_newton = solve(np.eye(144), IMAGE + level, penalty)
    monkeypatch.delattr(Lagrangian, "step")
    result = solve(scipy.sparse.eye_array(144), IMAGE + level, penalty)
    assert result.success
    np.testing.assert_allclose(result.x, by_newton.x, atol=1e-7, rtol=0)
    assert result.zero_blocks.tolist() == by_newton.zero_blocks.tolist()


@pytest.mark.parametrize("rounds", [1, denoising._MOST_ROUNDS])
@pytest.mark.parametrize("spread", [0.2, 3])
def test_weights_repeated_samples_and_zeros(spread, rounds, monkeypatch):
    monkeypatch.setattr(denoising, "_MOST_ROUNDS", rounds)
    rng = np.random.default_rng(0)
    A = np.eye(150)[np.r_[:150, :40]] * 10 ** rng.uniform(-spread, spread, (190, 1))
    b, blocks = 3 * rng.standard_normal(190), random_blocks("graph", 150, rng, free_share=0.1)
    assert_optimal(solve(scipy.sparse.csr_array(A), b, blocks.at(0.5)), A, b, blocks)


@pytest.mark.parametrize("kind", ["grid", "graph"])
@pytest.mark.parametrize("share", [0.7, 0.05])
def test_missing_pixels(share, kind):
    rng = np.random.default_rng(0)
    seen, blocks = rng.random(144) < share, random_blocks("graph", 144, rng)
    if kind == "grid":
        D, rows = np.eye(144)[GRID[:, 0]] - np.eye(144)[GRID[:, 1]], np.c_[: len(GRID)]
        blocks = Blocks(D, rows, np.ones(len(GRID)), lambda lam, _: GraphFusedLasso(lam, GRID))
    A, b = np.eye(144)[seen], IMAGE[seen]
    assert_optimal(solve(scipy.sparse.csr_array(A), b, blocks.at(0.1)), A, b, blocks)


def test_a_weak_penalty_fills_missing_pixels_quickly():
    seen, penalty = np.random.default_rng(0).random(144) < 0.5, GraphFusedLasso(1e-5, GRID)
    A, b = np.eye(144)[seen], IMAGE[seen]
    result = solve(scipy.sparse.csr_array(A), b, penalty, maxiter=15)
    assert result.success
    assert result.fun == pytest.approx(solve(A, b, penalty).fun, rel=1e-6)


@pytest.mark.parametrize("convert", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("side", [3, 4, 5, 6])
@pytest.mark.parametrize("lam", [0.03, 0.1, 0.3])
def test_an_intercept_that_the_pixels_could_supply_changes_no_fit(lam, side, convert):
    edges = GRID[np.isin(GRID, PIXELS[:side, :side]).all(axis=1)]
    edges, b = edges // 12 * side + edges % 12, np.random.default_rng(1).random(side**2)
    found, expected = (
        solve(convert(np.eye(b.size)), b, GraphFusedLasso(lam, edges), intercept=intercept)
        for intercept in (True, False)
    )
    assert found.success
    np.testing.assert_allclose(found.x + found.intercept, expected.x, atol=1e-6)


def test_a_path_from_a_flat_image():
    found, expected = (
        path(A, IMAGE, GraphFusedLasso(1, GRID), n_lams=4)
        for A in (scipy.sparse.eye_array(144), np.eye(144))
    )
    assert all(result.success for result in found)
    np.testing.assert_allclose([r.x for r in found], [r.x for r in expected], atol=1e-5)


def test_each_round_is_a_step():
    arguments, states = (scipy.sparse.eye_array(144), IMAGE, GraphFusedLasso(0.3, GRID)), []
    short = solve(*arguments, tol=0, maxiter=2, callback=states.append)
    assert (short.status, [state.step for state in states]) == (SolverStatus.OUT_OF_BUDGET, [1, 2])
    assert solve(*arguments, warm_start=short).success


@pytest.mark.parametrize("rounds", [0, denoising._MOST_ROUNDS])
def test_a_well_mixed_graph_is_solved_without_a_factor(rounds, monkeypatch):
    monkeypatch.setattr(denoising, "_MOST_ROUNDS", rounds)
    monkeypatch.delattr("scipy.sparse.linalg.splu")  # It would fill in.
    rng = np.random.default_rng(0)
    edges, signal = rng.integers(6_000, size=(18_000, 2)), rng.standard_normal(6_000)
    edges = edges[edges[:, 0] != edges[:, 1]]
    result = solve(scipy.sparse.eye_array(6_000), signal, GraphFusedLasso(0.25, edges), maxiter=200)
    assert result.success
    pulls = np.bincount(edges.ravel(), np.outer(result.dual, [1, -1]).ravel(), 6_000)
    assert abs(result.dual).max() <= 0.25
    assert result.fun == pytest.approx(pulls @ (signal - pulls / 2), rel=1e-6)
