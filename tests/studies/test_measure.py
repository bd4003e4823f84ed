import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import fastopt
from fastopt import studies
from fastopt.stochastic import drawing
from tests.support.backends import only
from tests.support.memory import peak_bytes
from tests.support.optional import need
from tests.support.study_helpers import (
    assert_same_bits,
    in_parts,
    normal,
    normal_rows,
    small_samples,
)

pytestmark = small_samples


def test_figures_are_those_of_the_samples():
    drawn = []

    def grad(x, rng):
        drawn.append([x + rng.gamma(2, size=x.shape), rng.standard_normal(x.shape)])
        return dict(zip(["skewed", "normal"], drawn[-1], strict=True))

    x = np.arange(6.0).reshape(2, 3)
    study = studies.measure({"a": normal, "b": grad}, x, n_samples=301, reference=lambda x: x)
    found, parts = study["b"], np.array(drawn)
    total = parts.sum(axis=1)
    assert len(total) == 301
    assert_allclose(found.mean, total.mean(0), rtol=1e-12)
    assert_allclose(found.bias, total.mean(0) - x, rtol=1e-12)
    assert_allclose(found.variance, total.var(0, ddof=1), rtol=1e-12)
    owners = [found, found.parts["skewed"], found.parts["normal"]]
    for owner, rows in zip(owners, [total, parts[:, 0], parts[:, 1]], strict=True):
        norms = np.linalg.norm(rows.reshape(301, 6), axis=1)
        assert owner.mean_variance.value == pytest.approx(rows.var(0, ddof=1).mean(), rel=1e-12)
        assert owner.norm_variance.value == pytest.approx(norms.var(ddof=1), rel=1e-12)
    ratio = found.norm_variance.value / study["a"].norm_variance.value
    assert found.norm_variance_ratio.value == pytest.approx(ratio)
    assert study["a"].mean_variance_ratio == (1, 1, 1)
    noise = found.variance.sum()
    assert found.signal_to_noise == pytest.approx(
        math.sqrt((found.mean**2).sum() / noise - 1 / 301)
    )


def test_shared_streams_make_a_ratio_exact():
    estimators = {"one": normal, "three": in_parts}
    study = studies.measure(estimators, [0.0, 0.0], n_samples=200, baseline="three", seed=0)
    assert_allclose(study["one"].mean_variance_ratio, 1 / 9, rtol=1e-9)
    assert study["three"].parts["signal"].mean_variance == (0, 0, 0)


def test_a_large_mean_does_not_cancel_the_variance():
    small, large = (
        studies.measure({"g": normal_rows}, [mean], n_samples=3000, batched=True, seed=0)["g"]
        for mean in (0.0, 1e9)
    )
    assert_allclose(large.mean_variance, small.mean_variance, rtol=1e-6)


def test_the_reported_seed_repeats_a_study():
    first = studies.measure({"g": normal}, [0.0], n_samples=50)
    assert_same_bits(first, studies.measure({"g": normal}, [0.0], n_samples=50, seed=first.seed))
    assert studies.measure({"g": normal}, [0.0], n_samples=50)["g"].mean != first["g"].mean


def test_memory_does_not_grow_with_the_samples():
    def peak(n):
        keywords = {"n_samples": n, "batched": True, "seed": 0}
        return peak_bytes(lambda: studies.measure({"g": normal_rows}, np.ones(20), **keywords))

    peak(4000)
    assert peak(200_000) < peak(4000) + 200_000


def test_cost_is_each_estimators_own_time_without_its_first_call(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(drawing, "perf_counter", lambda: clock[0])

    def taking(first, later):
        costs = itertools.chain([first], itertools.repeat(later))

        def grad(x, rng):
            clock[0] += next(costs)
            return normal(x, rng)

        return grad

    study = studies.measure({"slow": taking(100, 3), "fast": taking(100, 1)}, [0.0], n_samples=20)
    assert (study["slow"].seconds_per_sample, study["fast"].seconds_per_sample) == (3, 1)
    assert study["slow"].variance_times_seconds == 3 * study["slow"].mean_variance.value


def test_one_huge_sample_is_warned_of_at_the_callers_line():
    def spiky(x, rng, k):
        return rng.standard_normal((k, 1)) + 1e3 * (np.arange(k) == 7)[:, None] * (next(calls) == 3)

    calls, options = itertools.count(), {"batched": True, "seed": 0}
    with pytest.warns(studies.ReliabilityWarning, match="'spiky': a few samples dominate") as seen:
        study = studies.measure(
            {"calm": normal_rows, "spiky": spiky}, [0.0], n_samples=1000, **options
        )
    assert [(warning.filename, str(warning.message)) for warning in seen] == [
        (__file__, *study.warnings)
    ]
    assert study["spiky"].effective_samples == pytest.approx(1, abs=0.01)


def test_constant_estimators():
    estimators = {
        "exact": lambda x, rng: x,
        "rounded": lambda x, rng: x.astype(np.float32),
        "wrong": lambda x, rng: 2 * x,
        "noisy": normal,
    }
    study = studies.measure(estimators, [0.1, 0.0], n_samples=100, reference=lambda x: x + 1e-17)
    assert study["exact"].mean_variance == study["exact"].norm_variance == (0, 0, 0)
    assert "Never varied, though a rare draw might: exact, rounded, wrong." in str(study)
    assert study["exact"].signal_to_noise == math.inf
    assert math.isnan(study["wrong"].mean_variance_ratio.value)
    assert study["noisy"].mean_variance_ratio.value == math.inf


def test_bias_is_untested_without_a_reference_and_for_the_reference():
    for reference in (None, "g"):
        found = studies.measure({"g": normal}, [0.0], n_samples=9, reference=reference)["g"]
        assert found.bias is found.bias_verdict is None
        assert math.isnan(found.bias_p_value)


@pytest.mark.filterwarnings("error")
def test_samples_too_large_to_judge_are_warned_of():
    huge = {"g": lambda x, rng: 1e100 * rng.standard_normal(1)}
    with pytest.warns(studies.ReliabilityWarning, match="float64"):
        study = studies.measure(huge, [0.0], n_samples=99, reference=lambda x: x, seed=0)
    assert math.isnan(study["g"].bias_p_value)


def test_functions_cannot_alter_the_point_or_earlier_samples():
    buffer = np.empty(2)

    def careless(x, rng):
        buffer[:] = normal(x, rng)
        x[:] = 99
        return buffer

    def reference(x):
        x[:] = 99
        return [1, 1]

    x = np.ones(2)
    estimators = {"careless": careless, "careful": normal}
    study = studies.measure(estimators, x, n_samples=100, reference=reference)
    assert study["careless"].mean_variance == study["careful"].mean_variance
    assert study["careless"].bias_p_value == study["careful"].bias_p_value
    assert x.tolist() == [1, 1]


def test_tensors_come_back_as_tensors():
    torch = need("torch")

    def grad(x, rng):
        return x + torch.from_numpy(rng.standard_normal((2, 2))).float()

    found = studies.measure({"g": grad}, torch.ones(2, 2), n_samples=9, reference=torch.clone)["g"]
    for array in (found.mean, found.variance, found.bias):
        assert isinstance(array, torch.Tensor)
        assert array.shape == (2, 2)


@only("generic", "cuda-generic", "cuda-card")
def test_arrays_on_any_device(backend):
    def grad(x, rng):
        return x + backend.array(rng.standard_normal(2), "float64")

    options = {"reference": lambda x: x, "seed": 0}
    x = backend.array([1.0, 2.0], "float64")
    at_point = studies.measure({"g": grad}, x, n_samples=20, **options)["g"]
    along = studies.compare({"g": grad}, x, 3, replicates=2, **options)["g"]
    expected = studies.measure({"g": normal}, [1.0, 2.0], n_samples=20, **options)["g"]
    assert_allclose(backend.host(at_point.mean), expected.mean)
    expected = studies.compare({"g": normal}, [1.0, 2.0], 3, replicates=2, **options)["g"]
    assert_allclose(backend.host(along.runs[1].x), expected.runs[1].x)
    assert_allclose(along.mean_variance, expected.mean_variance)


@only("cuda-generic", "cuda-card")
def test_batched_records_on_a_device_are_those_on_the_host(backend):
    def tracked(array):
        def grad(x, rng, k):
            return x + array(rng.standard_normal((k, 2)))

        estimators = {"g": grad, "long": lambda x, rng, k: 2 * grad(x, rng, k)}
        tracker = studies.Tracker(estimators, n_samples=1100, reference="g", batched=True, seed=0)
        for step in range(2):
            tracker.record(step, array(np.ones(2)))
        found = tracker.result()["long"]
        return found.relative_bias, found.step_variance

    assert_allclose(tracked(backend.array), tracked(np.array))


@pytest.mark.parametrize("fault", [np.nan, KeyboardInterrupt, ZeroDivisionError])
def test_a_fault_carries_the_finished_chunks(fault):
    calls = itertools.count()

    def faulty(x, rng):
        if next(calls) < 150:
            return normal(x, rng)
        if isinstance(fault, float):
            return [fault]
        raise fault

    expected = KeyboardInterrupt if fault is KeyboardInterrupt else fastopt.SamplingError
    with pytest.raises(expected) as caught:
        studies.measure({"g": faulty}, [0.0], n_samples=1000, seed=0)
    if fault is not KeyboardInterrupt:
        assert str(caught.value).startswith("sample 150: estimator 'g' ")
    whole = studies.measure({"g": normal}, [0.0], n_samples=128, seed=0)
    assert_same_bits(caught.value.partial, whole)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"estimators": [normal]}, TypeError, "dict of functions"),
        ({"estimators": {}}, ValueError, "empty"),
        ({"estimators": {1: normal}}, TypeError, "must be strings"),
        ({"estimators": {"": normal}}, ValueError, "empty name"),
        ({"estimators": {"g": 3}}, TypeError, "must be a function"),
        ({"estimators": {"g": lambda x, rng: [[1.0]]}}, ValueError, "estimator 'g' has shape"),
        ({"x": [np.nan]}, ValueError, "finite"),
        ({"x": [1j]}, TypeError, "real"),
        ({"n_samples": 1}, ValueError, "at least 2"),
        ({"n_samples": 1e3}, TypeError, "integer"),
        ({"reference": "h"}, ValueError, "reference must be one of 'g'"),
        ({"reference": np.zeros(1)}, TypeError, "function of x"),
        ({"reference": lambda x: [1, 2]}, ValueError, "result of reference has shape"),
        ({"reference": lambda x: [np.inf]}, ValueError, "result of reference holds"),
        ({"reference": normal}, fastopt.SamplingError, r"reference\(x\) raised TypeError"),
        ({"baseline": "h"}, ValueError, "baseline"),
        ({"workers": 0}, ValueError, "workers"),
        ({"seed": -1}, ValueError, "seed"),
        ({"batched": "no"}, TypeError, "batched"),
        ({"label": 3}, TypeError, "label"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        studies.measure(**{"estimators": {"g": normal}, "x": [0.0], "n_samples": 5, **change})


@pytest.mark.parametrize(
    ("n_samples", "batch_size", "rows", "calls"),
    [(5, None, 2, 3), (1025, None, 32, 33), (40_000, None, 1024, 40), (100, 7, 7, 15)],
)
def test_every_batched_call_has_the_same_rows(n_samples, batch_size, rows, calls):
    drawn = []

    def grad(x, rng, k):
        drawn.append(normal_rows(x, rng, k))
        return drawn[-1]

    options = {"n_samples": n_samples, "batched": True, "batch_size": batch_size}
    study = studies.measure({"g": grad}, [0.0], **options)
    assert (np.shape(drawn), study.settings["batch_size"]) == ((calls, rows, 1), rows)
    assert_allclose(study["g"].mean_variance.value, np.ravel(drawn)[:n_samples].var(ddof=1))
    means = np.mean(drawn[: n_samples // rows], axis=1)
    assert_allclose(study["g"].step_variance.value, means.var(ddof=1))
