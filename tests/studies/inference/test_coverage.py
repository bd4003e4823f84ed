"""The intervals and the bias test, against known answers, over many seeds."""

import numpy as np
import pytest

from fastopt import studies
from tests.support.study_helpers import (
    NEAR_THE_FIT,
    held,
    normal_rows,
    small_samples,
    text_messages,
)

pytestmark = small_samples


def repeated(estimators, x, n, repeats, reference=None):
    options = {"n_samples": n, "reference": reference, "batched": True}
    return [studies.measure(estimators, x, seed=seed, **options) for seed in range(repeats)]


def coverage(results, name, quantity, truth):
    return held([getattr(result[name], quantity) for result in results], truth)


def assert_about_95(share, repeats):
    """Neither too narrow nor, where the repeats can show it, too wide."""
    margin = 3 * np.sqrt(0.95 * 0.05 / repeats)
    assert abs(share - 0.95) < margin


def alarms(results, name):
    return np.mean([result[name].bias_p_value < 0.05 for result in results])


def test_intervals_and_alarms_on_one_jump():
    problem, repeats = studies.OneJump(), 250
    results = repeated(problem.batched_estimators, [0.0], 1000, repeats, problem.gradient)
    for name, quantity, truth in [
        ("score", "mean_variance", 76.74722),
        ("reparam", "mean_variance", 1),
        ("reparam", "norm_variance", 1 - 2 / np.pi),
        ("boundary", "mean_variance_ratio", 1 / 76.74722),
    ]:
        assert_about_95(coverage(results, name, quantity, truth), repeats)
    assert 0.01 < alarms(results, "score") < 0.07
    assert 0.01 < alarms(results, "boundary") < 0.07
    assert alarms(results, "reparam") == 1
    assert not any(result.warnings for result in results)


def test_false_alarms_are_corrected_across_components():
    problem = studies.ObliqueJump()
    unbiased = {"boundary": problem.batched_estimators["boundary"]}
    assert alarms(repeated(unbiased, problem.x0, 200, 200, problem.gradient), "boundary") < 0.07
    results = repeated({"wide": normal_rows}, np.zeros(100), 100, 100, lambda x: x)
    assert alarms(results, "wide") < 0.07


def test_false_alarms_against_an_estimator():
    problem = studies.ObliqueJump()
    results = repeated(problem.batched_estimators, problem.x0, 100, 100, "boundary")
    assert alarms(results, "score") < 0.08
    assert alarms(results, "reparam") == 1


def test_a_two_valued_sample_is_covered():
    def signs(x, rng, k):
        return rng.choice([-1.0, 1.0], (k, 1))

    results = repeated({"signs": signs}, [0.0], 200, 150)
    assert coverage(results, "signs", "mean_variance", 1) > 0.92


def test_lognormal_tails_are_covered_or_warned_of():
    def skewed(x, rng, k):
        return rng.lognormal(size=(k, 1))

    results = repeated({"skewed": skewed}, [0.0], 1000, 150, lambda x: [np.exp(0.5)])
    assert coverage(results, "skewed", "mean_variance", (np.e - 1) * np.e) > 0.9
    assert np.mean([bool(result.warnings) for result in results]) > 0.9
    assert alarms(results, "skewed") < 0.07


def test_text_messages_near_the_fit_are_covered():
    problem = text_messages()
    results = repeated(problem.batched_estimators, NEAR_THE_FIT, 1000, 100, problem.gradient)
    for name, truth in {"score": 3300315, "reparam": 698.258, "boundary": 4441.5}.items():
        assert coverage(results, name, "mean_variance", truth) > 0.88
    assert alarms(results, "boundary") < 0.08


@pytest.mark.parametrize(
    ("n", "least_coverage", "most_alarms"), [(16, 0.8, 0.12), (1000, 0.9, 0.06)]
)
def test_text_messages_heavy_tails_are_warned_of(n, least_coverage, most_alarms):
    problem = text_messages()
    boundary = {"boundary": problem.batched_estimators["boundary"]}
    results = repeated(boundary, problem.x0, n, 200, problem.gradient)
    assert all("a few samples dominate" in result.warnings[0] for result in results)
    assert coverage(results, "boundary", "mean_variance", 163593.6) > least_coverage
    assert alarms(results, "boundary") < most_alarms


@pytest.mark.parametrize("replicates", [1, 3, 8])
def test_intervals_and_alarms_along_paths(replicates):
    problem, repeats = studies.OneJump(), 100
    options = {"reference": problem.gradient, "lr": 0.2, "maximize": True, "batched": True}
    options |= {"replicates": replicates, "record_every": 100}
    boundary, steps = {"boundary": problem.batched_estimators["boundary"]}, 24 // replicates
    results = [studies.compare(boundary, [1.0], steps, seed=s, **options) for s in range(repeats)]
    assert_about_95(coverage(results, "boundary", "mean_variance", 1), repeats)
    assert alarms(results, "boundary") < 0.1


def test_replicates_set_the_interval_when_paths_differ():
    """The first step goes to ±1 for good, and the variance is 1 on one side and 4 on the other."""

    def forking(x, rng, k):
        return rng.standard_normal((k, 1)) * (2 if x[0] > 0 else 1)

    study = studies.compare(
        {"forking": forking},
        [0.0],
        20,
        lr=lambda step: float(step == 1),
        n_variance_samples=1000,
        batched=True,
        seed=0,
    )
    _, low, high = study["forking"].mean_variance
    assert low < (1 + 19 * 2.5) / 20 < high
    assert high / low > 2
