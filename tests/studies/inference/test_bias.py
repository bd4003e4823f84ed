"""The bias test accuses the biased, and nobody else."""

import math
import re
from collections import Counter

import numpy as np
import pytest
from scipy.special import expit

from fastopt import studies
from tests.support.optional import need
from tests.support.study_helpers import normal, normal_rows, small_samples

pytestmark = small_samples


def verdicts(grad, x, reference, n, repeats=20, batch_size=None, **others):
    options = {"n_samples": n, "reference": reference, "batched": True, "batch_size": batch_size}
    results = (studies.measure({"g": grad, **others}, x, seed=s, **options) for s in range(repeats))
    return Counter(result["g"].bias_verdict for result in results)


class Digits:
    """Logistic regression, one image to a sample. Some pixels are inked in a single image."""

    def __init__(self, decay=0.0):
        need("sklearn")
        from sklearn.datasets import load_digits

        data = load_digits()
        self.images, self.labels, self.decay = data.data / 16, data.target > 4, decay
        self.x = 0.1 * np.random.default_rng(0).standard_normal(64)

    def rows(self, x, chosen):
        images = self.images[chosen]
        return (expit(images @ x) - self.labels[chosen])[:, None] * images + self.decay * x

    def sample(self, x, rng, k):
        return self.rows(x, rng.integers(len(self.images), size=k))

    def exact(self, x):
        return self.rows(x, slice(None)).mean(axis=0)


@pytest.mark.parametrize(("decay", "noise"), [(0, 0), (0.01, 0), (0, 1e-4)])
def test_rare_features_are_no_sign_of_bias(decay, noise):
    digits = Digits(decay)

    def grad(x, rng, k):
        return digits.sample(x, rng, k) + noise * rng.standard_normal((k, 64))

    assert verdicts(grad, digits.x, digits.exact, 500)["biased"] <= 1


@pytest.mark.parametrize("n", [16, 32])
def test_a_few_spikes_in_some_components_excuse_the_quiet_ones(n):
    digits = Digits()

    def noisy_digits(x, rng, k):
        return digits.sample(x, rng, k) + 1e-4 * rng.standard_normal((k, 64))

    def spiky(x, rng, k):
        return rng.standard_normal((k, 20)) + 100 * (rng.random((k, 20)) < 0.01)

    assert verdicts(noisy_digits, digits.x, digits.exact, n)["biased"] <= 1
    assert verdicts(spiky, np.zeros(20), np.ones_like, n)["biased"] <= 1


@pytest.mark.parametrize(("size", "chance", "n"), [(4, 0.1, 16), (6, 0.01, 200)])
def test_a_spike_in_one_of_a_few_components_excuses_those_that_drew_none(size, chance, n):
    def spiky(x, rng, k):
        return rng.standard_normal((k, size)) + 100 * ((rng.random((k, size)) < chance) - chance)

    assert verdicts(spiky, np.zeros(size), np.copy, n)["biased"] <= 1


def test_the_skew_of_a_small_normal_sample_is_no_excuse():
    assert verdicts(normal_rows, [5.0], np.zeros_like, 16, repeats=100) == {"biased": 100}


def test_a_conviction_says_which_draws_it_could_not_see():
    def spiky(x, rng):  # Unbiased, but until a spike comes it is a shifted normal.
        return rng.standard_normal(1) + 1000 * (rng.random() < 0.01) - 10

    study = studies.measure({"g": spiky}, [0.0], n_samples=16, reference=np.copy, seed=1)
    assert study["g"].bias_verdict == "biased"
    assert "16 independent samples can miss draws as rare as 1 in 4," in " ".join(
        str(study).split()
    )
    assert verdicts(lambda x, rng, k: [spiky(x, rng)], [0.0], np.copy, 500, 4, 1)["biased"] == 0


def test_rare_features_in_the_reference_are_no_sign_of_bias():
    digits = Digits()
    exact = digits.exact(digits.x)

    def grad(x, rng, k):
        return exact + 1e-4 * rng.standard_normal((k, 64))

    assert verdicts(grad, digits.x, "sampled", 500, sampled=digits.sample)["biased"] <= 1


@pytest.mark.parametrize("measured", [1, 16])
def test_rare_features_along_paths_are_no_sign_of_bias(measured):
    digits = Digits(decay=0.01)
    options = {"replicates": 2, "n_variance_samples": measured, "lr": 0.01, "record_every": 30}
    options |= {"reference": digits.exact, "batched": True}
    for seed in range(4):
        study = studies.compare({"g": digits.sample}, digits.x, 30, seed=seed, **options)
        assert study["g"].bias_verdict != "biased"


def test_rare_features_do_not_hide_a_bias_in_the_others():
    digits = Digits()

    def clipped(x, rng, k):
        rows = digits.sample(x, rng, k)
        return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1)

    assert verdicts(clipped, digits.x, digits.exact, 1000, repeats=5) == {"biased": 5}


@pytest.mark.parametrize(
    ("draw", "mean"),
    [
        (lambda rng, shape: 1 + 1e3 * (rng.random(shape) < 1e-3), 2),
        (lambda rng, shape: rng.lognormal(0, 3, shape), math.exp(4.5)),
        (lambda rng, shape: -rng.pareto(1.5, shape), -2),
        (lambda rng, shape: rng.normal(size=shape) + 100 * (rng.random(shape) < 0.01), 1),
    ],
    ids=["rare event", "lognormal", "no variance", "rare event in noise"],
)
def test_long_tails_are_no_sign_of_bias(draw, mean):
    found = verdicts(lambda x, rng, k: draw(rng, (k, 30)), np.zeros(30), lambda x: x + mean, 100)
    assert found["biased"] <= 1


@pytest.mark.parametrize("n", [4, 6, 10])
def test_long_tails_in_many_components_excuse_a_handful_of_samples(n):
    def skewed(x, rng, k):
        return rng.lognormal(-2, 2, (k, 300))

    assert verdicts(skewed, np.zeros(300), np.ones_like, n, batch_size=1)["biased"] <= 1


def test_a_long_tail_in_the_reference_is_no_sign_of_a_thin_bias():
    def heavy(x, rng, k):
        return rng.lognormal(-2, 2, (k, 1)) * rng.normal(1, 6, (k, 300))

    def calm(x, rng, k):
        return rng.normal(1, 0.1, (k, 300))

    found = verdicts(calm, np.zeros(300), "heavy", 16, repeats=60, batch_size=1, heavy=heavy)
    assert found["biased"] == 0


def test_skewed_noise_that_all_components_share_is_no_sign_of_a_thin_bias():
    def shared(x, rng, k):
        return rng.lognormal(-1.125, 1.5, (k, 1)) + 3 * rng.standard_normal((k, 300))

    assert verdicts(shared, np.zeros(300), np.ones_like, 64, repeats=100)["biased"] <= 1


def test_a_few_samples_of_one_long_tail_are_seldom_convicted():
    def skewed(x, rng, k):
        return rng.lognormal(-4.5, 3, (k, 1))

    assert verdicts(skewed, [1.0], np.copy, 32, repeats=100)["biased"] <= 3


def test_a_reference_that_drew_only_zeros_accuses_nobody():
    def rewarded(x, rng, k):
        return 1e4 * (rng.random((k, 1)) < 1e-4)

    assert verdicts(normal_rows, [1.0], "r", 100, repeats=3, r=rewarded) == {"inconclusive": 3}


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_rounding_where_the_gradient_is_zero_is_no_bias(dtype):
    """The path derivative of the ELBO vanishes at q = p, sample by sample."""
    for mean, deviation in [(0.3, 0.11), (10.1, 0.11), (1.7, 0.7), (-4.2, 3.3)]:

        def path(x, rng, k, mean=mean, deviation=deviation):
            scale, noise = np.exp(x[1]), rng.standard_normal(k, dtype=dtype)
            z = x[0] + scale * noise
            by_z = (z - x[0]) / scale**2 - (z - mean) / deviation**2
            return np.column_stack([by_z, by_z * scale * noise])

        x = np.array([mean, math.log(deviation)], dtype)
        assert "biased" not in verdicts(path, x, np.zeros_like, 2000, repeats=1)


@pytest.mark.parametrize(("dtype", "scale"), [("float32", 1), ("float32", 1e3), ("float64", 1e5)])
@pytest.mark.parametrize("distance", [0, 1e-3, 1])
def test_rounding_in_large_terms_that_cancel_is_no_bias(distance, dtype, scale):
    rng = np.random.default_rng(0)
    A = scale * rng.standard_normal((500, 8))
    b = A.sum(axis=1) + scale * rng.standard_normal(500)

    def shuffled(x, rng):
        order = rng.permutation(500)
        rows, targets = A[order].astype(dtype), b[order].astype(dtype)
        return rows.T @ (rows @ x.astype(dtype) - targets)

    x = np.linalg.lstsq(A, b)[0] + distance
    options = {"n_samples": 200, "reference": lambda x: A.T @ (A @ x - b), "seed": 0}
    verdict = studies.measure({"g": shuffled}, x, **options)["g"].bias_verdict
    assert verdict == "none found" if distance == 1 else verdict != "biased"


@pytest.mark.parametrize(
    ("dtype", "scale", "verdict"),
    [("float64", 1e-8, "biased"), ("float32", 1e-2, "biased"), ("float64", 1e-20, "inconclusive")],
)
def test_a_small_gradient_does_not_hide_a_bias(dtype, scale, verdict):
    def shifted(x, rng, k):
        return scale * (0.5 + rng.standard_normal((k, 2)))

    assert verdicts(shifted, np.zeros(2, dtype), np.zeros_like, 400, repeats=3) == {verdict: 3}


def test_a_noisy_component_does_not_hide_a_bias_in_a_quiet_one():
    def uneven(x, rng, k):
        return (rng.standard_normal((k, 2)) + np.array([0, 1])) * [1e3, 1e-3]

    assert verdicts(uneven, np.zeros(2), np.zeros_like, 100, repeats=5) == {"biased": 5}


@pytest.mark.parametrize("reference", [np.copy, "exact", "noisy"])
@pytest.mark.parametrize("kind", ["measure", "compare"])
def test_what_is_plainly_wrong_is_never_cleared(kind, reference):
    estimators = {
        "exact": lambda x, rng: x,
        "noisy": normal,
        "rounded": lambda x, rng: x.astype("float32"),
        "doubled": lambda x, rng: 2 * x,
        "detached": lambda x, rng: normal(x, rng) * [1, 0],
        "shifted": lambda x, rng: normal(x, rng) + 1,
    }
    options = {"reference": reference, "seed": 1}
    if kind == "measure":
        study = studies.measure(estimators, [0.1, 2.0], n_samples=200, **options)
    else:
        study = studies.compare(estimators, [0.1, 2.0], 10, replicates=2, **options)
    assert study["rounded"].bias_verdict == "none found"
    assert study["shifted"].bias_verdict == "biased"
    assert study["doubled"].bias_verdict in ("biased", "inconclusive")
    assert study["detached"].bias_verdict == "inconclusive"
    assert re.search(r"component 1 is off by 2.*never", study["detached"].bias_doubt)
    assert f"'detached': {study['detached'].bias_doubt}." in study.warnings


def test_a_small_component_is_not_lost_in_the_rounding_of_a_large_one():
    def detached(x, rng, k):
        return np.tile(x * [1, 0], (k, 1))

    x = np.array([1e4, 1e-3], "float32")
    assert verdicts(detached, x, np.copy, 100, repeats=1) == {"inconclusive": 1}


def test_the_reference_need_only_be_defined_at_the_point():
    def reference(x):
        return {1.0: [0.0]}[x[0]]

    assert verdicts(normal_rows, [1.0], reference, 200, repeats=1) == {"biased": 1}


def test_only_an_inconclusive_test_lacks_a_p_value():
    estimators = {"steady": lambda x, rng: x + 0.2, "noisy": normal}
    found = [
        studies.measure(estimators, [0.0], n_samples=100, reference="noisy", seed=seed)["steady"]
        for seed in range(20)
    ]
    outcomes = {(each.bias_verdict, math.isnan(each.bias_p_value)) for each in found}
    assert outcomes == {("none found", False), ("inconclusive", True)}


def test_a_deterministic_error_cannot_cancel_along_a_path():
    options = {"lr": 0.5, "replicates": 1, "n_variance_samples": 2, "reference": np.copy}
    found = studies.compare({"doubled": lambda x, rng: 2 * x}, [0.1], 40, **options)["doubled"]
    assert abs(found.bias[0]) < 0.01
    assert found.bias_verdict in ("biased", "inconclusive")


@pytest.mark.parametrize("problem", [studies.OneJump(), studies.ObliqueJump()], ids=repr)
def test_few_samples_convict_the_biased_built_in_estimator(problem):
    reparam = problem.batched_estimators["reparam"]
    assert verdicts(reparam, problem.x0, problem.gradient, 64) == {"biased": 20}


def test_heavy_tails_along_paths_do_not_hide_a_bias():
    problem = studies.ChangePoint(studies.coal_disasters())
    reparam = {"reparam": problem.batched_estimators["reparam"]}
    options = {"lr": 0.1, "maximize": True, "replicates": 3, "record_every": 20, "batched": True}
    for seed in range(5):
        study = studies.compare(
            reparam, problem.x0, 20, reference=problem.gradient, seed=seed, **options
        )
        assert study["reparam"].bias_verdict == "biased"
