"""How large the bias and the noise are: values on closed forms, and the intervals' coverage."""

import math
import runpy

import numpy as np
import pytest

from fastopt import studies
from tests.studies.inference.test_dependent_rows import shared
from tests.support.study_helpers import ROOT, held, normal, normal_rows, small_samples

pytestmark = small_samples

SCRIPT = runpy.run_path(str(ROOT / "examples" / "interval_coverage.py"))


@pytest.mark.parametrize(
    ("noise", "size", "n", "repeats", "reference"),
    [
        ("even", 2, 64, 60, np.ones_like),
        ("lopsided", 2, 64, 40, "noisy"),
        ("even", 10_000, 24, 30, np.ones_like),
        ("lopsided", 10_000, 24, 30, np.ones_like),
    ],
)
def test_intervals_hold_on_closed_forms(noise, size, n, repeats, reference):
    shares = SCRIPT["sizes_held"](SCRIPT[noise], size, n, repeats, reference=reference)
    least = 0.95 - 2.5 * math.sqrt(0.95 * 0.05 / repeats)
    assert min(min(each[:3]) for each in shares.values()) > least
    assert shares[0][3] < 0.05


def test_noise_is_not_taken_for_bias_in_many_dimensions():
    """The noisy estimator's `bias` is the longest, yet it is the only one without any."""
    estimators = {
        "noisy": lambda x, rng: x + 3 * rng.standard_normal(x.size),
        "2%": lambda x, rng: 1.02 * x + 0.2 * rng.standard_normal(x.size),
        "9%": lambda x, rng: 1.09 * x + 0.2 * rng.standard_normal(x.size),
    }
    study = studies.measure(estimators, np.ones(10_000), n_samples=64, reference=np.copy, seed=0)
    assert max(study, key=lambda name: np.linalg.norm(study[name].bias)) == "noisy"
    assert [each.bias_verdict for each in study.values()] == ["none found", "biased", "biased"]
    assert study["noisy"].relative_bias.low == 0 < study["noisy"].relative_bias.high < 0.15
    for name, truth in [("2%", 0.02), ("9%", 0.09)]:
        _, low, high = study[name].relative_bias
        assert 0.85 * truth < low < truth < high < 1.15 * truth
    assert study["9%"].noise_scale == pytest.approx((0.04 / 1.09**2,) * 3, rel=0.05)
    assert study["9%"].mean_squared_error(4) == pytest.approx((0.09**2 + 0.01,) * 3, rel=0.05)


def test_in_one_dimension_the_interval_is_about_students():
    study = studies.measure({"g": normal}, [1.2], n_samples=2000, reference=np.ones_like, seed=0)
    _, low, high = study["g"].relative_bias
    assert (high - low) / 2 == pytest.approx(1.96 / math.sqrt(2000), rel=0.1)


def test_what_cannot_be_bounded_or_known():
    options = {"n_samples": 100, "seed": 0}
    found = studies.measure({"g": normal}, np.zeros(3), **options)["g"]
    assert found.noise_scale.low > 5
    assert found.noise_scale.high == math.inf
    assert found.relative_bias is found.mean_squared_error(1) is None
    with pytest.raises(ValueError, match="n must be"):
        found.mean_squared_error(0)

    found = studies.measure({"g": normal}, np.ones(3), reference="g", **options)["g"]
    assert found.relative_bias is None
    assert found.mean_squared_error(1) == found.mean_variance

    study = studies.measure({"g": normal}, np.ones(3), reference=np.zeros_like, **options)
    assert study["g"].relative_bias.value == math.inf
    assert "inf%" not in str(study)

    options |= {"batched": True, "batch_size": 100, "reference": np.copy}
    found = studies.measure({"g": normal_rows}, np.ones(3), **options)["g"]
    assert np.isnan(found.relative_bias).all()


@pytest.mark.parametrize("kind", ["measure", "one path", "replicates"])
def test_noise_that_a_calls_rows_share_is_no_bias(kind):
    estimators = {"sound": shared, "shifted": lambda x, rng, k: shared(x, rng, k) + 0.5}
    options, x = {"reference": np.copy, "batched": True}, np.ones(50)

    def study(seed):
        if kind == "measure":
            return studies.measure(estimators, x, n_samples=256, seed=seed, **options)
        steps, replicates = (24, 1) if kind == "one path" else (5, 5)
        stepping = {"n_samples": 8, "lr": 0, "replicates": replicates, "record_every": steps}
        return studies.compare(estimators, x, steps, seed=seed, **stepping, **options)

    results = [study(seed) for seed in range(25)]
    assert held([each["sound"].relative_bias for each in results], 0) > 0.9
    shifted = [each["shifted"].relative_bias for each in results]
    assert held(shifted, 0.5) > 0.83
    assert np.mean([each.value for each in shifted]) == pytest.approx(0.5, abs=0.02)
    assert np.mean([each.high for each in shifted]) < 0.6


@pytest.mark.parametrize("reference", [np.copy, "sound"])
def test_sizes_along_paths_are_ratios_of_averages(reference):
    estimators = {"sound": normal, "long": lambda x, rng: 0.2 * x + normal(x, rng)}
    options = {"drive": "sound", "lr": 0.2, "replicates": 6, "reference": reference, "seed": 0}
    study = studies.compare(estimators, np.full(20, 3.0), 10, trajectory_every=1, **options)
    squares = np.mean([run.trajectory[:-1] ** 2 for run in study["sound"].runs])
    assert study["long"].relative_bias == pytest.approx((0.2, 0.2, 0.2), abs=0.015)
    assert study["long"].squared_bias == pytest.approx((0.04 * squares,) * 3, rel=0.15)
    assert study["sound"].noise_scale == pytest.approx((1 / squares,) * 3, rel=0.1)


def test_one_outlying_replicate_does_not_stretch_a_band_over_decades():
    def forking(x, rng, k):
        """One path in eight leaves its start upwards, where the variance is 9 and not 1."""
        rows = rng.standard_normal((k, 1))
        return rows * (3 if x[0] > 0 else 1) + 1.15 * (x[0] == 0)

    options = {"lr": lambda step: float(step == 1), "n_variance_samples": 2000, "batched": True}
    found = studies.compare({"g": forking}, [0.0], 4, seed=0, **options)["g"]
    assert sum(run.x[0] > 0 for run in found.runs) == 1
    curve = found.curves["mean_variance"]
    assert 3 < (curve.high / curve.low).max() < 30
