"""Intervals and the bias test, when the rows of a batched call depend on each other."""

import json

import numpy as np
import pytest

from fastopt import studies
from tests.support.study_helpers import held, normal_rows, small_samples

pytestmark = small_samples


def shared(x, rng, k):
    """Half of a row's unit variance is common to its call, as from one minibatch."""
    return x + (rng.standard_normal(x.shape) + rng.standard_normal((k, *x.shape))) / np.sqrt(2)


def paired(x, rng, k):
    """Each draw twice, as antithetic pairs give for an even function."""
    return x + np.tile(rng.standard_normal((k // 2, *x.shape)), (2, 1))


ESTIMATORS = {"plain": normal_rows, "shared": shared, "paired": paired}
# The variance of the mean of 8 rows.
STEP_VARIANCES = {"plain": 1 / 8, "shared": 1 / 2 + 1 / 16, "paired": 1 / 4}


def study(kind, seed, estimators=ESTIMATORS, **options):
    options = {"reference": np.copy, "batched": True, "seed": seed, **options}
    if kind == "measure":
        return studies.measure(estimators, np.ones(3), n_samples=320, batch_size=8, **options)
    options |= {"n_samples": 8, "drive": "plain", "replicates": 1, "record_every": 40}
    return studies.compare(estimators, np.ones(3), 40, **options)


@pytest.mark.parametrize("kind", ["measure", "compare"])
def test_intervals_hold_and_alarms_are_rare(kind):
    results = [study(kind, seed) for seed in range(60)]
    for name, truth in STEP_VARIANCES.items():
        found = [result[name] for result in results]
        steps = [each.step_variance for each in found]
        assert np.mean(steps, axis=0)[0] == pytest.approx(truth, rel=0.06)
        assert held(steps, truth) > 0.87
        assert held([each.step_variance_ratio for each in found], 8 * truth) > 0.87
        assert np.mean([each.bias_p_value < 0.05 for each in found]) < 0.1
        if kind == "measure":
            assert held([each.mean_variance for each in found], 1) > 0.87


@pytest.mark.parametrize("kind", ["measure", "compare"])
def test_a_bias_still_shows(kind):
    estimators = {"plain": normal_rows, "shifted": lambda x, rng, k: shared(x, rng, k) + 1}
    assert study(kind, 0, estimators)["shifted"].bias_verdict == "biased"


@pytest.mark.parametrize("batch_size", [100, 200, 400])
def test_one_or_two_calls_convict_nobody(batch_size):
    options = {"n_samples": 200, "batch_size": batch_size, "batched": True, "seed": 0}
    found = studies.measure({"g": shared}, np.ones(30), reference=np.copy, **options)["g"]
    assert found.bias_verdict == "inconclusive"
    assert "too few calls" in found.bias_doubt


def test_the_step_variance_is_reported_only_if_batched():
    result = study("measure", 0)
    value, low, high = result["shared"].step_variance
    heading, _, _, line, *_ = str(result).split("\n\n")[2].splitlines()
    assert "variance of a mean of 8" in heading
    assert f"{value:.3g} [{low:.3g}, {high:.3g}]" in line
    rows = {(row["estimator"], row["quantity"]): row for row in json.loads(result.to_json())}
    assert rows["shared", "step_variance"]["high"] == high
    assert rows["plain", "step_variance_ratio"]["value"] == 1

    unbatched = studies.measure({"g": lambda x, rng: x}, [1.0], n_samples=5)
    assert unbatched["g"].step_variance is unbatched["g"].step_variance_ratio is None


def test_the_table_shows_a_step_of_one_row_only_if_it_varies_unlike_the_measured_rows():
    def with_a_baseline(x, rng, k):
        return normal_rows(x, rng, k) * (10 if k == 1 else 0.1)

    for grad, shown in [(normal_rows, False), (with_a_baseline, True)]:
        result = studies.compare({"g": grad}, np.ones(3), 20, batched=True, seed=0)
        assert ("variance of a mean of 1" in str(result)) is shown
