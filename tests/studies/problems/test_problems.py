import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize

from fastopt import studies
from tests.support.study_helpers import NEAR_THE_FIT, point, small_samples, text_messages

COAL = studies.ChangePoint(studies.coal_disasters())
CASES = {
    "one jump": (studies.OneJump(), np.array([-0.7])),
    "oblique jump": (studies.ObliqueJump(), point([0.1, 0.4], [1.3, 0.7])),
    "coal": (COAL, point([1.0, 0.1, -0.2], [0.2, 0.15, 0.3])),
    "coal, stride 5": (
        studies.ChangePoint(studies.coal_disasters(), stride=5),
        point([1.0, 0.1, -0.2], [0.2, 0.15, 0.3]),
    ),
}
each_case = pytest.mark.parametrize(("problem", "x"), CASES.values(), ids=CASES)


def measured(problem, x, n=200_000):
    estimators = problem.batched_estimators
    return studies.measure(
        estimators, x, n_samples=n, reference=problem.gradient, batched=True, seed=0
    )


def assert_near(interval, truth):
    """Within the interval stretched to about four standard errors."""
    value, low, high = interval
    assert value - 2 * (value - low) < truth < value + 2 * (high - value)


@each_case
def test_gradient_is_the_derivative_of_the_elbo(problem, x):
    shifts = 1e-6 * np.eye(len(x))
    differences = [(problem.elbo(x + shift) - problem.elbo(x - shift)) / 2e-6 for shift in shifts]
    assert_allclose(problem.gradient(x), differences, rtol=1e-6, atol=1e-7)


@small_samples
@each_case
def test_only_reparam_is_biased(problem, x):
    study = measured(problem, x)
    assert study["reparam"].bias_p_value < 1e-9
    for name in ("score", "boundary"):
        error = np.sqrt(study[name].variance / 200_000)
        assert (abs(study[name].mean - problem.gradient(x)) < 4 * error).all()


@each_case
def test_one_sample_is_a_batch_of_one(problem, x):
    for name, grad in problem.estimators.items():
        rows = problem.batched_estimators[name](x, np.random.default_rng(1), 1)
        np.testing.assert_array_equal([grad(list(x), np.random.default_rng(1))], rows)


@pytest.mark.parametrize(
    ("x", "gradient", "variance"),
    [(-1, -1.540693, 70.00429), (0, -4.188894, 76.74722), (1, -3.540693, 126.51146)],
)
def test_one_jump_has_its_closed_forms(x, gradient, variance):
    assert_allclose(studies.OneJump().gradient([x]), [gradient], atol=1e-6)
    study = measured(studies.OneJump(), [x])
    for name, truth in {"score": variance, "reparam": 1, "boundary": 1}.items():
        assert_near(study[name].mean_variance, truth)


def test_oblique_jump_has_its_closed_forms():
    problem = studies.ObliqueJump()
    assert_allclose(problem.gradient(problem.x0), [-2.40868, 0.92752, 4.41737, 1.8044], atol=1e-5)
    study = measured(problem, problem.x0)
    assert_allclose(study["boundary"].variance[0::2], [2.37276, 7.18105], rtol=0.015)
    mu, sigma = np.array([0.3, -0.2]), np.array([0.8, 0.5])
    by_rho = (1 - np.exp(-sigma)) ** 2 * (mu**2 + 2 * sigma**2)
    assert_allclose(study["reparam"].variance, np.c_[sigma**2, by_rho].ravel(), rtol=0.03)


def test_coal_has_its_known_elbos():
    assert COAL.elbo(COAL.x0) == pytest.approx(-269.765725, abs=1e-6)
    best = point([1.11974, -0.08108, -0.36196], [0.08957, 0.12102, 0.04760])
    fit = minimize(lambda x: -COAL.elbo(x), best, jac=lambda x: -COAL.gradient(x))
    assert -fit.fun == pytest.approx(-176.94937, abs=1e-5)
    assert_allclose(fit.x, best, atol=1e-3)


def test_text_messages_have_their_known_elbos_and_gradients():
    problem = text_messages()
    assert_allclose(problem.x0, [2.636237728, 0.261736966] * 2 + [0, 0.541324855], atol=1e-9)
    assert problem.elbo(problem.x0) == pytest.approx(-560.76555, abs=1e-5)
    assert problem.elbo(NEAR_THE_FIT) == pytest.approx(-299.63445, abs=1e-5)
    assert_allclose(
        problem.gradient(problem.x0), [35.9, -169.5393, 8.6, -174.1215, 0, 0], atol=1e-4
    )
    expected = [-21.965, -2.0314, 39.0856, -3.2936, -1.3715, -2.1939]
    assert_allclose(problem.gradient(NEAR_THE_FIT), expected, atol=1e-4)


def test_text_messages_give_the_published_programs_sample():
    class Replay:
        def standard_normal(self, shape):
            return np.array([[0.5, -1, 0.25] if shape[1] == 3 else [-0.3, 0.8]])

        def integers(self, high, size):
            return np.array([12])  # Day 26.

    problem = text_messages()
    score, reparam, boundary = (grad(problem.x0, Replay()) for grad in problem.estimators.values())
    expected = [-293.698699674, 248.937503133, 587.397399349, 0, -122.260103352, 289.811718201]
    assert_allclose(score, expected, atol=1e-8)
    expected = [-31.307936654, -8.166771774, 250.121570793, -140.655792185, -0.25, 0.592613024]
    assert_allclose(reparam, expected, atol=1e-8)
    assert_allclose(boundary - reparam, [0, 0, 0, 0, 110.034944138, -27.428146102], atol=1e-8)


def test_text_messages_have_their_known_variances():
    study = measured(text_messages(), NEAR_THE_FIT)
    known = {"score": (3300315, 3.91e6), "reparam": (698.258, 1507), "boundary": (4441.5, 1.71e4)}
    for name, (mean_variance, norm_variance) in known.items():
        assert_near(study[name].mean_variance, mean_variance)
        assert_near(study[name].norm_variance, norm_variance)
    assert_allclose(study["reparam"].mean[4:], [0.4, 0.7862], atol=0.005)


@pytest.mark.parametrize(
    ("counts", "stride", "error", "message"),
    [
        ([], 1, ValueError, "non-empty vector"),
        ([[1, 2]], 1, ValueError, "non-empty vector"),
        ([1, -1], 1, ValueError, r"counts\[1\] is -1"),
        ([1.5], 1, ValueError, "whole numbers"),
        ([1, np.nan], 1, ValueError, "is nan"),
        ([1, np.inf], 1, ValueError, "is inf"),
        ([0, 0], 1, ValueError, "all zero"),
        (["a"], 1, TypeError, "counts"),
        ([1, 2], 0, ValueError, "stride"),
        ([1, 2], 3, ValueError, "at most the 2 counts"),
    ],
)
def test_bad_counts_are_refused(counts, stride, error, message):
    with pytest.raises(error, match=message):
        studies.ChangePoint(counts, stride=stride)


def test_a_problem_keeps_copies_and_checks_its_points():
    counts = studies.coal_disasters().astype(float)
    problem = studies.ChangePoint(counts)
    counts[:], problem.x0[:] = 7, 7
    assert problem.elbo(problem.x0) == COAL.elbo(COAL.x0)
    with pytest.raises(ValueError, match=r"must have shape \(6,\)"):
        problem.elbo(np.zeros(4))
