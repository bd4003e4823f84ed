"""Every deterministic method against optima from an interior-point solver."""

import numpy as np
import pytest

from fastopt import SolverStatus, primal_dual
from tests.primal_dual.problems import FUSED, LASSO, LATENT, LOGISTIC, NAMES, OVERLAP, REFERENCES

each_reference = pytest.mark.parametrize("reference", REFERENCES, ids=NAMES)

# The steps that an independent implementation took to gaps of 1e-4 and 1e-6, problem by problem.
# It had not reached those marked "-" after 10,000.
KNOWN_STEPS = [
    ("nested", {}, "54/74 23/36 60/80 36/54 14/24"),
    ("restarted", {}, "191/289 106/161 166/254 118/205 52/90"),
    ("fb", {}, "161/237 51/112 173/274 86/216 21/44"),
    ("fb", {"kappa": -0.5}, "197/330 75/167 198/370 129/298 29/66"),
    ("fb", {"kappa": -1}, "231/360 164/370 227/420 277/480 50/100"),
    ("fb", {"average": True}, "-/- 620/- 8370/- 6690/- 150/5140"),
    ("fbf", {}, "4710/8660 254/670 1290/2930 7770/- 107/225"),
    ("accelerated", {}, "960/9530 95/840 320/3000 277/2880 40/330"),
    ("accelerated", {"preset": "loris-verhoeven"}, "1170/- 145/1140 410/3730 310/3150 57/420"),
    ("accelerated", {"preset": "midpoint"}, "1630/- 227/1760 580/5260 410/3990 87/640"),
    ("accelerated", {"preset": "condat-vu"}, "2000/- 277/2210 710/6480 500/4860 106/800"),
    ("accelerated", {"bounded": False}, "-/- 8720/- -/- -/- 3120/-"),
    (
        "accelerated",
        {"bounded": False, "preset": "loris-verhoeven"},
        "-/- 6020/- -/- 9110/- 2310/-",
    ),
]


def known_cases():
    for method, options, row in KNOWN_STEPS:
        for reference, cell in zip(REFERENCES, row.split(), strict=True):
            counts = zip((1e-4, 1e-6), cell.split("/"), strict=True)
            budgets = {gap: 2 * int(count) for gap, count in counts if count != "-"}
            if budgets:
                label = "-".join(map(str, [method, *options.values(), reference.name]))
                yield pytest.param(method, options, reference, budgets, id=label)


@pytest.mark.parametrize(("method", "options", "reference", "budgets"), list(known_cases()))
def test_reaches_the_optimum_within_twice_the_known_steps(method, options, reference, budgets):
    reached = {}

    def watch(state):
        if state.fun is not None:
            for gap in budgets:
                if state.fun <= (1 + gap) * reference.objective and reference.gap(state) <= gap:
                    reached.setdefault(gap, state.step)
            if len(reached) == len(budgets):
                raise StopIteration

    # The unbounded step sizes depend on the horizon, which was 10,000 for the known counts.
    horizon = max(budgets.values()) if options.get("bounded", True) else 10_000
    reference.solve(method=method, tol=0, maxiter=horizon, callback=watch, **options)
    assert all(reached.get(gap, np.inf) <= budget for gap, budget in budgets.items()), reached


@each_reference
@pytest.mark.parametrize(
    "keywords", [{}, {"method": "nested"}, {"method": "fb"}, {"method": "fb", "kappa": 1}], ids=str
)
def test_a_tight_solve_matches_the_reference(reference, keywords):
    result = reference.solve(tol=1e-10, **keywords)
    assert result.success
    assert result.fun == pytest.approx(reference.objective, rel=1e-8)
    assert abs(reference.gap(result)) <= 1e-8
    np.testing.assert_allclose(result.x, reference.x, atol=1e-4)
    assert result.zero_blocks.tolist() == reference.zero_blocks


@each_reference
@pytest.mark.parametrize("method", ["auto", "nested", "restarted"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_default_tolerance_is_met_and_finds_the_zero_blocks(reference, method, dtype):
    result = reference.solve(reference.A.astype(dtype), method=method)
    assert result.status is SolverStatus.CONVERGED
    assert result.x.dtype == result.dual.dtype == dtype
    assert result.x.shape == (reference.p,)
    assert reference.gap(result) <= 1e-6
    assert result.zero_blocks.tolist() == reference.zero_blocks


@each_reference
@pytest.mark.parametrize("method", ["auto", "nested", "restarted", "fb", "fbf", "accelerated"])
def test_the_reported_error_bounds_the_true_gap(reference, method):
    history = reference.solve(method=method, maxiter=200).history
    gaps = 1 - reference.objective / history.fun
    assert (gaps[2:] <= history.error[2:] + 1e-11).all()


@pytest.mark.parametrize("preset", ["chen", "loris-verhoeven", "midpoint", "condat-vu"])
def test_unbounded_acceleration_gains_with_its_horizon(preset):
    short, long = (
        LOGISTIC.gap(LOGISTIC.solve(method="accelerated", preset=preset, bounded=False, maxiter=n))
        for n in (100, 1000)
    )
    assert 0 < long < short / 5


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_rescaled_data_take_the_same_steps(scale):
    plain = OVERLAP.solve()
    scaled = primal_dual.solve(
        OVERLAP.A * scale, OVERLAP.b, OVERLAP.penalty_at(OVERLAP.lam * scale)
    )
    assert scaled.nit == plain.nit
    np.testing.assert_allclose(scaled.x * scale, plain.x, atol=1e-9)


@pytest.mark.parametrize("method", ["nested", "restarted"])
@pytest.mark.parametrize("flaw", ["one huge column", "uncentred", "small intercept"])
def test_a_stalled_run_is_no_success(flaw, method):
    rng = np.random.default_rng(0)
    A, penalty = rng.standard_normal((200, 12)), primal_dual.L1(5)
    b = A[:, 1:5].sum(axis=1) + 0.3 * rng.standard_normal(200)
    if flaw == "one huge column":
        A[:, 0] *= 1e7
    elif flaw == "uncentred":
        A, b = A + 1e3, b - b.mean()
    else:
        A, b = np.c_[1e7 * A, np.ones(200)], b + 3
        penalty = primal_dual.GroupLasso(5e7, [[j] for j in range(12)])
    fit = np.linalg.lstsq(A, b)[0]
    reachable = 0.5 * np.sum((A @ fit - b) ** 2) + penalty.lam * abs(fit[:12]).sum()
    result = primal_dual.solve(A, b, penalty, method=method, maxiter=100)
    assert result.fun > 2 * reachable
    assert result.status is SolverStatus.OUT_OF_BUDGET


@pytest.mark.parametrize("method", ["nested", "restarted"])
@pytest.mark.parametrize("offset", [1e7, 1e9, 1e11])
@pytest.mark.parametrize("penalised", [[0], [0, 1], [2]])
def test_timestamps_beside_an_intercept_give_no_false_success(penalised, offset, method):
    rng = np.random.default_rng(0)
    seconds = rng.standard_normal(200)
    A = np.c_[offset + seconds, np.ones(200), np.zeros(200)]
    b = seconds + 0.3 * rng.standard_normal(200)
    penalty = primal_dual.GroupLasso(1 / offset, [[j] for j in penalised])
    reachable = 0.5 * np.sum((seconds - b) ** 2) + 1 + 1 / offset  # At x = (1, −offset, 0).
    result = primal_dual.solve(A, b, penalty, method=method, maxiter=100)
    assert result.fun > 2 * reachable
    assert result.status is SolverStatus.OUT_OF_BUDGET


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("n", [1, 50, 100_000])
def test_a_constant_column_that_is_free_does_not_prevent_success(n, dtype):
    rng = np.random.default_rng(0)
    A = np.c_[rng.standard_normal((n, 3)), np.full(n, 0.7)].astype(dtype)
    b = 2 + 0.1 * rng.standard_normal(n)
    result = primal_dual.solve(A, b, primal_dual.GroupLasso(n, [[0, 1, 2]]))
    assert result.success
    np.testing.assert_allclose(result.x, [0, 0, 0, b.mean() / 0.7], atol=1e-4)


@pytest.mark.parametrize("method", ["auto", "nested", "restarted"])
@pytest.mark.parametrize("scale", [0, 1e-17, 1e-8])
def test_a_negligible_column_does_not_prevent_success(scale, method):
    A, unused = LASSO.A.copy(), LASSO.zero_blocks[0]
    A[:, unused] *= scale
    result = LASSO.solve(A, method=method)
    assert result.success
    assert result.zero_blocks.tolist() == LASSO.zero_blocks


@pytest.mark.parametrize("method", ["auto", "nested", "restarted", "fb"])
def test_zero_edges_of_a_grid_whose_dual_is_not_unique(method):
    rng = np.random.default_rng(21)
    A = rng.standard_normal((40, 49))
    b = A @ np.repeat(rng.choice([0, 0, 0, 1, -2], 7), 7) + rng.standard_normal(40)
    edges = [(i, i + 1) for i in range(49) if i % 7 < 6] + [(i, i + 7) for i in range(42)]
    penalty = primal_dual.GraphFusedLasso(20, edges, l1_weight=0.3)
    x = primal_dual.solve(A, b, penalty, method="nested", tol=1e-12).x
    blocks = abs(np.r_[np.diff(x[np.array(edges)]).ravel(), x])
    assert not ((blocks > 1e-9) & (blocks < 1e-3)).any()
    found = primal_dual.solve(A, b, penalty, method=method).zero_blocks
    assert found.tolist() == np.flatnonzero(blocks < 1e-9).tolist()


@pytest.mark.parametrize("method", ["auto", "nested", "fb"])
@pytest.mark.parametrize("reference", [LASSO, OVERLAP, LATENT], ids=lambda r: r.name)
def test_a_strong_penalty_zeroes_every_block(reference, method):
    result = primal_dual.solve(reference.A, reference.b, reference.penalty_at(1e4), method=method)
    assert result.success
    assert result.fun == pytest.approx(reference.objective_at_zero, rel=1e-6)
    assert len(result.zero_blocks) == len(getattr(reference, "groups", range(reference.p)))


@pytest.mark.parametrize("method", ["auto", "nested", "restarted", "fb", "fbf"])
@pytest.mark.parametrize(
    "penalty",
    [primal_dual.GroupLasso(0, [[0, 1], [1, 2]]), primal_dual.GraphFusedLasso(1.0, [])],
    ids=repr,
)
def test_no_penalty_gives_least_squares(penalty, method):
    A = LASSO.A[:, ::12]
    result = primal_dual.solve(A, LASSO.b, penalty, method=method, tol=1e-9)
    assert result.success
    np.testing.assert_allclose(result.x, np.linalg.lstsq(A, LASSO.b)[0], atol=1e-6)


def test_an_exact_fit_converges_though_its_optimum_is_zero():
    result = primal_dual.solve(LASSO.A, LASSO.b, primal_dual.L1(0))
    assert result.success
    np.testing.assert_allclose(LASSO.A @ result.x, LASSO.b, atol=1e-7)


def test_l1_weight_soft_thresholds_the_fused_solution():
    """For A = I this is a theorem (Friedman, Hastie, Höfling and Tibshirani, 2007)."""
    b, edges = FUSED.x + 0.1 * np.sin(np.arange(FUSED.p)), FUSED.edges
    fused, sparse = (
        primal_dual.solve(
            np.eye(FUSED.p), b, primal_dual.GraphFusedLasso(0.1, edges, l1_weight=w), tol=1e-10
        )
        for w in (0, 5)
    )
    expected = np.sign(fused.x) * np.maximum(abs(fused.x) - 0.5, 0)
    np.testing.assert_allclose(sparse.x, expected, atol=1e-7)
    variables = sparse.zero_blocks[sparse.zero_blocks >= len(edges)] - len(edges)
    assert 0 < len(variables) < FUSED.p
    assert variables.tolist() == np.flatnonzero(expected == 0).tolist()


def test_a_variable_in_no_group_is_free_but_for_the_latent_penalty():
    A, b = np.eye(3), [1.0, 1.0, 5.0]
    free = primal_dual.solve(A, b, primal_dual.GroupLasso(9, [[0, 1]]))
    held = primal_dual.solve(A, b, primal_dual.LatentGroupLasso(0.5, [[0, 1]]))
    np.testing.assert_allclose(free.x, [0, 0, 5], atol=1e-5)
    np.testing.assert_allclose(held.x, [0.5, 0.5, 0], atol=1e-5)


def test_the_running_mean_is_of_the_new_iterates_alone():
    iterates = []
    LASSO.solve(method="fb", maxiter=5, x0=np.ones(LASSO.p), callback=iterates.append)
    mean = LASSO.solve(method="fb", maxiter=5, x0=np.ones(LASSO.p), average=True)
    np.testing.assert_allclose(mean.x, np.mean([state.x for state in iterates], axis=0))
    np.testing.assert_allclose(mean.dual, np.mean([state.dual for state in iterates], axis=0))


@pytest.mark.parametrize("seed", range(8))
def test_nested_and_restarted_agree_on_uneven_correlated_columns(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.integers(10, 50, 2)
    A = rng.standard_normal((n, p)) * rng.uniform(0.3, 3, p) + 0.5
    groups = [rng.permutation(p)[:4] for _ in range(p)]
    penalty = [
        primal_dual.L1(1),
        primal_dual.GroupLasso(0.2, groups),
        primal_dual.LatentGroupLasso(1, groups),
        primal_dual.GraphFusedLasso(1, [group[:2] for group in groups], l1_weight=0.2),
    ][seed // 2]
    b, loss = rng.choice([-1, 1], n), ("quadratic", "logistic")[seed % 2]
    nested, restarted = (
        primal_dual.solve(A, b, penalty, loss=loss, method=name) for name in ("nested", "restarted")
    )
    assert nested.success
    assert restarted.success
    assert nested.fun == pytest.approx(restarted.fun, rel=1e-6)
