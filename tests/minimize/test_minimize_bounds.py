import numpy as np
import pytest
import scipy.optimize

import fastopt
from fastopt import Bounds, SolverStatus
from fastopt_bench import bounded_problems
from tests.minimize.objectives import CENTRE, START, bowl, on, rosenbrock
from tests.support.backends import only
from tests.support.optional import need
from tests.support.threads import numba_threads

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])
# Free, bounded below, above and on both sides, fixed, and with a bound that is never met.
LOWER = np.array([[-np.inf, 0.75, -np.inf], [-1, 0.5, -9]])
UPPER = np.array([[np.inf, np.inf, 0.25], [0.125, 0.5, 9]])
ACTIVE = np.array([[False, True, True], [True, True, False]])


def inside(fun, lower, upper):
    def guarded(x):
        assert np.all((lower <= x) & (x <= upper))
        return fun(x)

    return guarded


def flat_bowl(x):
    value, gradient = bowl(x.reshape(2, 3))
    return value, gradient.ravel()


def never(x):
    raise AssertionError("the objective was called")


@DTYPES
def test_stays_inside_lands_on_the_bounds_and_resumes_to_the_same_bits(backend, dtype, tmp_path):
    def run(**options):
        fun, x0 = on(backend, inside(bowl, LOWER, UPPER)), backend.array(START, dtype)
        box = Bounds(backend.array(LOWER), backend.array(UPPER))
        return fastopt.minimize(fun, x0, jac=True, bounds=box, memory=3, **options)

    result = run()
    x, gradient = backend.host(result.x), backend.host(result.jac)
    assert result.success and x.dtype == dtype and "projected" in result.message
    np.testing.assert_array_equal(x[ACTIVE], [0.75, 0.25, 0.125, 0.5])
    np.testing.assert_array_equal(gradient, bowl(x)[1])
    assert abs(gradient[~ACTIVE]).max() <= 1e-5 < abs(gradient[ACTIVE]).min()

    fastopt.save_state(tmp_path / "run.npz", run(maxiter=4).state_dict())
    resumed = run(resume=fastopt.load_state(tmp_path / "run.npz"))
    assert resumed.nfev == result.nfev
    np.testing.assert_array_equal(backend.host(resumed.x), x)


@pytest.mark.parametrize("history_dtype", [None, "float32"])
def test_resumes_after_every_iteration(history_dtype):
    problem = bounded_problems.torsion(8, 10)

    def run(**options):
        box = Bounds(problem.lower, problem.upper)
        return fastopt.minimize(problem.fun, problem.x0, jac=True, bounds=box, gtol=1e-9, **options)

    result = run(maxiter=0, history_dtype=history_dtype)
    while result.status is SolverStatus.OUT_OF_BUDGET:
        result = run(maxiter=result.nit + 1, resume=result)
    assert result.success
    assert result.state_dict()["curvature"]["rows"].dtype == (history_dtype or "float64")
    np.testing.assert_equal(result.state_dict(), run(history_dtype=history_dtype).state_dict())


def test_resuming_with_other_bounds():
    early = fastopt.minimize(bowl, START, jac=True, bounds=Bounds(LOWER, UPPER))
    with pytest.raises(ValueError, match="pass them again"):
        fastopt.minimize(never, START, jac=True, resume=early)
    lifted = fastopt.minimize(bowl, START, jac=True, bounds=Bounds(), resume=early)
    np.testing.assert_allclose(lifted.x, CENTRE, atol=1e-5)
    moved = fastopt.minimize(
        inside(bowl, 2, 3), START, jac=True, bounds=Bounds(2, 3), resume=lifted
    )
    assert moved.success and (moved.x == 2).all()


@only("cuda-forwards")
def test_an_iteration_on_a_device_moves_only_numbers(backend):
    stiffness = backend.array(np.linspace(1, 2, 50))

    def cost(maxiter):
        x0, lower = backend.array(np.full(50, 0.1)), backend.array(np.resize([0.05, -1], 50))
        with backend.counting() as counts:
            result = fastopt.minimize(
                lambda x: ((stiffness * x * x).sum() / 2, stiffness * x),
                x0,
                jac=True,
                bounds=Bounds(lower),
                maxiter=maxiter,
            )
        return np.array([result.nfev, counts.waits, counts.uploads])

    assert list(cost(4) - cost(3)) == [1, 4, 0]


def test_solves_all_that_scipy_does_in_about_as_few_evaluations():
    need("sklearn")
    ours = theirs = 0
    for problem in bounded_problems.bounded_problems():
        box = scipy.optimize.Bounds(problem.lower, problem.upper)
        fun = inside(problem.fun, box.lb, box.ub)
        result = fastopt.minimize(fun, problem.x0, jac=True, bounds=box)
        rival = scipy.optimize.minimize(fun, problem.x0, jac=True, bounds=box, options={"ftol": 0})
        assert result.success and problem.projected_gradient_size(result.x) <= 1e-5, problem.name
        assert result.fun <= rival.fun + 1e-6 * max(1, abs(rival.fun)), problem.name
        ours, theirs = ours + result.nfev, theirs + rival.nfev
    assert ours <= 1.15 * theirs


@pytest.mark.parametrize("seed", range(8))
def test_bounded_least_squares_has_the_exact_methods_active_set(seed):
    rng = np.random.default_rng(seed)
    A, b = rng.standard_normal((40, 25)) * np.geomspace(1, 100, 25), 10 * rng.standard_normal(40)
    lower, upper = rng.choice([-np.inf, -0.1, 0], 25), rng.choice([np.inf, 0.05], 25)
    fun = inside(bounded_problems.non_negative_least_squares("", A, b).fun, lower, upper)
    x = fastopt.minimize(fun, rng.standard_normal(25), jac=True, bounds=Bounds(lower, upper)).x
    exact = scipy.optimize.lsq_linear(A, b, (lower, upper), method="bvls", tol=1e-14)
    np.testing.assert_allclose(x, exact.x, atol=1e-5)
    np.testing.assert_array_equal((x == upper).astype(int) - (x == lower), exact.active_mask)


@pytest.mark.parametrize(
    "bounds",
    [Bounds(), Bounds(None, np.full(2, np.inf)), [(None, np.inf)] * 2, scipy.optimize.Bounds()],
)
def test_infinite_bounds_give_the_free_method(bounds):
    free = fastopt.minimize(rosenbrock, [-1.2, 1], jac=True)
    result = fastopt.minimize(rosenbrock, [-1.2, 1], jac=True, bounds=bounds)
    np.testing.assert_equal(result.state_dict(), free.state_dict())


def test_bounds_that_are_never_met_change_only_roundings():
    free = fastopt.minimize(bowl, START, jac=True)
    result = fastopt.minimize(bowl, START, jac=True, bounds=Bounds(-50, 50))
    assert result.nfev == free.nfev
    np.testing.assert_allclose(result.x, free.x, atol=1e-12)


def test_every_form_of_bounds_gives_the_same_run():
    lower, upper = LOWER.ravel(), UPPER.ravel()
    pairs = [
        [None if np.isinf(end) else end for end in pair] for pair in zip(lower, upper, strict=True)
    ]
    expected = fastopt.minimize(bowl, START, jac=True, bounds=Bounds(LOWER, UPPER)).x.ravel()
    for bounds in [
        Bounds(lower.tolist(), upper.astype("float32")),
        scipy.optimize.Bounds(lower, upper),
        scipy.optimize.Bounds(*zip(*pairs, strict=True)),
        pairs,
        np.array(pairs),
        np.column_stack([lower, upper]),
        zip(lower[:, None], upper, strict=True),
    ]:
        result = fastopt.minimize(
            flat_bowl, START.ravel(), jac=True, bounds=bounds, method="L-BFGS-B"
        )
        np.testing.assert_array_equal(result.x, expected)


def test_tensors():
    torch = need("torch")

    def fun(x):
        return torch.cosh(x - 1).sum(), torch.sinh(x - 1)

    box = Bounds(torch.tensor([2.0, 0, 0]), torch.tensor([3, 0.5, 3]))
    result = fastopt.minimize(fun, torch.zeros(3), jac=True, bounds=box)
    torch.testing.assert_close(result.x, torch.tensor([2, 0.5, 1]))
    assert isinstance(result.hess_inv @ result.x, torch.Tensor)


def test_every_variable_fixed():
    result = fastopt.minimize(bowl, START, jac=True, bounds=Bounds(2, 2), gtol=0)
    assert result.success and result.nfev == 1 and (result.x == 2).all()


@pytest.mark.parametrize("start", [1e-7, 1e-300, 0.3, 500])
def test_a_linear_objective_ends_exactly_in_its_corner(start):
    slopes, lower = np.geomspace(1e-3, 1e3, 300), np.linspace(0, -1e3, 300)
    x0, box = lower + start, Bounds(lower)
    result = fastopt.minimize(lambda x: (slopes @ x, slopes), x0, jac=True, bounds=box)
    assert result.success and result.nfev < 40
    np.testing.assert_array_equal(result.x, lower)


def test_a_box_narrower_than_gtol_is_still_searched():
    def fun(x):
        return np.sum((1e7 * x - 0.5) ** 2), 2e7 * (1e7 * x - 0.5)

    result = fastopt.minimize(fun, np.zeros(2), jac=True, bounds=Bounds(0, 1e-7))
    np.testing.assert_allclose(result.x, 5e-8)


def test_float32_keeps_inside_bounds_that_it_cannot_hold():
    lower, upper = np.array([1e-60, -0.1, -1e300]), np.array([1, 0.1, 1e300])
    fun = inside(lambda x: (x[0] - x[1], [1, -1, 0]), lower, upper)
    result = fastopt.minimize(fun, np.ones(3, "float32"), jac=True, bounds=Bounds(lower, upper))
    below_a_tenth = np.nextafter(np.float32(0.1), np.float32(0))
    np.testing.assert_array_equal(result.x, np.array([1e-45, below_a_tenth, 1], "float32"))


@pytest.mark.parametrize("fixed", [0.1, 0.7])  # One is rounded up, and one down.
def test_float32_is_fixed_at_a_number_as_numpy_compares_them(fixed):
    def run(bounds):
        fun = inside(lambda x: (x @ x, 2 * x), fixed, fixed)
        return fastopt.minimize(fun, np.ones(1, "float32"), jac=True, bounds=bounds)

    narrow, wide = np.full(1, fixed, "float32"), np.full(1, fixed)
    for bounds in (Bounds(fixed, fixed), Bounds(narrow, fixed), [(fixed, fixed)]):
        assert run(bounds).x == fixed
    for bounds in (Bounds(wide, wide), Bounds(wide[0], wide[0]), np.full((1, 2), fixed)):
        with pytest.raises(ValueError, match=r"between them\. Give the bounds in float32"):
            run(bounds)


def test_the_same_bits_for_any_thread_count():
    stiffness, lower = np.geomspace(1, 1e3, 70_000), np.resize([0.5, -1, 0], 70_000)

    def run():
        def fun(x):
            return (stiffness * x * x).sum() / 2, stiffness * x

        return fastopt.minimize(fun, lower + 1, jac=True, bounds=Bounds(lower), maxiter=8).x

    expected = run()
    with numba_threads(1):
        np.testing.assert_array_equal(run(), expected)


@only("generic", "cpu")
def test_only_the_objective_runs_under_the_callers_errstate(backend):
    box = Bounds([1e-60, -1e300], [1e300, np.inf])
    with np.errstate(all="raise"):
        result = fastopt.minimize(
            lambda x: (float(x[0]), [1, 0]), np.ones(2, "float32"), jac=True, bounds=box
        )
    assert result.success


@pytest.mark.parametrize(
    ("bounds", "error", "words"),
    [
        (Bounds([0, np.nan]), ValueError, r"x0\[1\] are \(nan, inf\); a bound must not be NaN"),
        ([(0, np.nan), (0, 1)], ValueError, r"x0\[0\] .* NaN"),
        (Bounds(2, [3, 1]), ValueError, r"x0\[1\] are \(2.0, 1.0\); an upper bound is less"),
        (Bounds(np.inf), ValueError, "no finite float32 lies between"),
        (Bounds(ub=-1e60), ValueError, "no finite float32 lies between"),
        (Bounds([0, 0, 0]), ValueError, r"bounds.lb has shape \(3,\)"),
        (Bounds(ub="high"), TypeError, "bounds.ub must be an array of real numbers"),
        ([(0, 1)] * 3, ValueError, "length of x0: 3 and 2"),
        (np.zeros((2, 3)), ValueError, r"must have shape \(2, 2\)"),
        ((0, 1), TypeError, r"a \(low, high\) pair"),
        ((np.zeros(3), np.ones(3)), TypeError, r"a \(low, high\) pair"),
        ([("0", "1")] * 2, TypeError, "real numbers"),
    ],
)
def test_bad_bounds_are_refused_by_name(bounds, error, words):
    with pytest.raises(error, match=words):
        fastopt.minimize(never, np.zeros(2, "float32"), jac=True, bounds=bounds)


def test_bounds_on_another_device_are_refused(cuda_backend):
    with pytest.raises(ValueError, match=r"bounds\.lb is on the host"):
        fastopt.minimize(never, cuda_backend.array([1.0]), jac=True, bounds=Bounds(np.zeros(1)))
