import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import fastopt
from fastopt import studies
from fastopt.studies import path_job
from tests.support.study_helpers import (
    assert_same_bits,
    figures,
    in_parts,
    normal,
    small_samples,
    text_messages,
)

pytestmark = small_samples

TOY = studies.ObliqueJump()
ADAM = {"lr": 0.05, "maximize": True, "betas": (0.8, 0.9), "eps": 1e-3, "eps_mode": "uncorrected"}


def toy_study(steps=12, **options):
    defaults = {"replicates": 3, "objective": TOY.elbo, "batched": True, "seed": 5, **ADAM}
    return studies.compare(TOY.batched_estimators, TOY.x0, steps, **defaults | options)


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("drive", [None, "boundary"])
@pytest.mark.parametrize(("n_samples", "measured"), [(1, 5), (4, 2)])
def test_measuring_never_alters_a_path(batched, drive, n_samples, measured):
    estimators = TOY.batched_estimators if batched else TOY.estimators
    options = {**ADAM, "n_samples": n_samples, "batched": batched, "trajectory_every": 1}
    extras = {"drive": drive, "reference": "score", "n_variance_samples": measured}
    study = studies.compare(estimators, TOY.x0, 8, replicates=2, seed=5, **extras, **options)
    for name, found in study.items():
        assert len(found.runs) == (2 if drive in (None, name) else 0)
        for run in found.runs:
            alone = fastopt.stochastic_adam(estimators[name], TOY.x0, 8, seed=run.seed, **options)
            assert_array_equal(run.trajectory, alone.trajectory)
    first, second = study["boundary"].runs
    assert first.seed == 5 != second.seed


def test_summaries_and_curves_are_those_of_the_runs():
    study = toy_study(record_every=5, keep_samples=True, trajectory_every=1, reference=TOY.gradient)
    for found in study.values():
        for quantity in ("mean_variance", "norm_variance"):
            per_step = np.array([getattr(run, quantity) for run in found.runs])
            assert getattr(found, quantity).value == pytest.approx(per_step.mean())
            windows = [window.mean() for window in np.split(per_step, [5, 10], axis=1)]
            assert_allclose(found.curves[quantity].value, windows)
            assert found.curves[quantity].steps.tolist() == [5, 10, 12]

        samples = np.array([run.samples for run in found.runs])
        paths = np.array([run.trajectory for run in found.runs])
        assert samples.shape == (3, 12, 16, 4)
        assert_allclose(found.variance, samples.var(axis=2, ddof=1).mean(axis=(0, 1)))
        exact = np.apply_along_axis(TOY.gradient, 2, paths[:, :-1])
        assert_allclose(found.bias, (samples.mean(axis=2) - exact).mean(axis=(0, 1)))
        power = (samples.mean(axis=2) ** 2).sum(axis=2).mean() / found.variance.sum()
        assert found.signal_to_noise == pytest.approx(math.sqrt(power - 1 / 16))

        elbos = np.apply_along_axis(TOY.elbo, 2, paths[:, [0, 5, 10, 12]])
        assert_allclose(found.curves["objective"].value, elbos.mean(axis=0))
        expected = stats.ttest_1samp(elbos[:, -1], 0).confidence_interval()
        assert_allclose(found.objective, [elbos[:, -1].mean(), *expected])


def test_followers_are_measured_at_the_drivers_points_on_its_streams():
    seen = {"leader": [], "follower": []}

    def recording(name):
        def grad(x, rng):
            seen[name].append((x[0], rng.random()))
            return normal(x, rng) if name == "leader" else in_parts(x, rng)

        return grad

    estimators = {name: recording(name) for name in seen}
    study = studies.compare(estimators, [1.0], 5, drive="leader", objective=sum, replicates=2)
    assert seen["leader"] == seen["follower"]
    assert len(set(seen["leader"])) == 2 * 5 * 16
    assert_allclose(study["follower"].mean_variance_ratio, 9)
    assert_allclose(study["follower"].parts["noise"].mean_variance, study["follower"].mean_variance)
    assert study["follower"].objective is None


def test_a_reference_estimator_is_drawn_on_each_ones_own_path():
    study = toy_study(30, reference="boundary")
    assert study["reparam"].bias_p_value < 1e-9
    assert study["score"].bias_p_value > 0.01
    assert math.isnan(study["boundary"].bias_p_value)


def test_the_length_of_the_rounds_changes_nothing(monkeypatch):
    usual = toy_study(reference=TOY.gradient)
    monkeypatch.setattr(path_job, "_ROUND_SECONDS", 1e-9)
    monkeypatch.setattr(path_job, "_SECONDS_PER_PAST_STEP", 0)
    assert_same_bits(usual, toy_study(reference=TOY.gradient))


def test_a_callback_sees_every_step_and_stops_all_paths_at_one():
    seen = []

    def callback(state):
        seen.append((state.step, state.replicate, state.estimator, state.x.copy()))
        state.x[:] = 99
        if state.step == 9:
            raise StopIteration

    stopped = toy_study(100, callback=callback, record_every=4, trajectory_every=1)
    expected = list(itertools.product(range(1, 9), range(3), stopped))
    assert [each[:3] for each in seen] == [*expected, (9, 0, "score")]
    for step, replicate, name, x in seen:
        assert_array_equal(x, stopped[name].runs[replicate].trajectory[step])
    tree = figures(stopped)
    for run in itertools.chain(*(fields["runs"] for fields in tree.values())):
        assert run["stopped"]
        run["stopped"] = False
    np.testing.assert_equal(tree, figures(toy_study(9, record_every=4, trajectory_every=1)))
    assert stopped.settings["steps"] == 9


def test_one_sample_has_no_variance_and_one_replicate_says_so():
    found = toy_study(n_variance_samples=1)["score"]
    assert np.isnan([*found.mean_variance, *found.norm_variance_ratio]).all()
    single = toy_study(replicates=1)
    assert "this path alone" in " ".join(str(single).split())
    assert math.isnan(single["score"].objective.low)


def test_identical_replicates_are_warned_of():
    def by_position(x, rng, k):
        return x + np.random.default_rng(int(abs(x[0]) * 1e9)).standard_normal((k, 1))

    with pytest.warns(studies.ReliabilityWarning, match="replicates are identical"):
        studies.compare({"g": by_position}, [1.0], 20, replicates=2, batched=True)


def test_a_fault_names_its_place_and_carries_the_finished_rounds():
    def faulty(x, rng):
        return normal(x, rng) if x[0] > 90.5 else [np.nan]

    options = {"lr": 1.0, "replicates": 2, "seed": 0, "record_every": 1}
    with pytest.raises(fastopt.SamplingError) as caught:
        studies.compare({"g": faulty}, [100.0], 50, **options)
    assert str(caught.value) == (
        "step 11, sample 0: estimator 'g' returned nan at flat index 0 (replicate 0 of 'g')"
    )
    partial = caught.value.partial
    whole = studies.compare({"g": normal}, [100.0], partial.settings["steps"], **options)
    assert_same_bits(partial, whole)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"steps": 0}, ValueError, "steps"),
        ({"replicates": 0}, ValueError, "replicates"),
        ({"drive": "other"}, ValueError, "drive must be one of 'score'"),
        ({"objective": 3}, TypeError, "objective must be a function"),
        ({"objective": lambda x: x}, TypeError, "result of objective must be a real number"),
        ({"reference": lambda x: 0.0}, ValueError, "result of reference has shape"),
        ({"callback": 3}, TypeError, "callback"),
        ({"record_every": 0}, ValueError, "record_every"),
        ({"n_samples": 0}, ValueError, "n_samples"),
        ({"lr": np.nan}, ValueError, "lr"),
        ({"batched": False}, fastopt.SamplingError, "estimator 'score' raised TypeError"),
    ],
)
def test_bad_arguments_are_refused(change, error, message):
    with pytest.raises(error, match=message):
        toy_study(**change)


def test_the_text_message_study_matches_the_reference_runs():
    """Each figure is within three of the standard deviations of 20 runs of another program."""
    problem = text_messages()
    options = {"replicates": 1, "objective": problem.elbo, "maximize": True, "batched": True}
    study = studies.compare(problem.batched_estimators, problem.x0, 10_000, seed=0, **options)
    assert study["reparam"].mean_variance_ratio.value == pytest.approx(0.0246, abs=3 * 0.0023)
    assert study["boundary"].mean_variance_ratio.value == pytest.approx(0.0266, abs=3 * 0.0031)
    elbos = {"score": (-356.7, 5.3), "reparam": (-297.8, 0.3), "boundary": (-297.6, 0.3)}
    for name, (elbo, deviation) in elbos.items():
        assert study[name].objective.value == pytest.approx(elbo, abs=3 * deviation)


@pytest.mark.parametrize(
    ("driving", "measured", "batch_size", "calls"),
    [
        (4, 4, None, [4, 4]),
        (4, 8, None, [4, 4]),
        (4, 10, None, [4, 6, 4]),
        (4, 2, 2, [2] * 4),
        (4, 12, 4, [4] * 3),
    ],
)
def test_a_batched_steps_calls_are_made_at_least_twice(driving, measured, batch_size, calls):
    drawn = []

    def grad(x, rng, k):
        drawn.append(rng.standard_normal((k, 1)))
        return drawn[-1]

    options = {"n_samples": driving, "n_variance_samples": measured, "batch_size": batch_size}
    study = studies.compare({"g": grad}, [0.0], 1, replicates=1, batched=True, **options)
    assert list(map(len, drawn)) == calls
    steps = np.concatenate([rows for rows in drawn if len(rows) <= driving]).reshape(-1, driving)
    assert_allclose(study["g"].step_variance.value, steps.mean(axis=1).var(ddof=1))
    assert_allclose(study["g"].mean_variance.value, np.concatenate(drawn)[:measured].var(ddof=1))


def test_a_step_of_one_row_is_repeated_now_and_then_and_shows_what_rows_share():
    def shared_noise(x, rng, k):
        return np.full((k, 50), rng.standard_normal(50))

    study = studies.compare({"g": shared_noise}, np.zeros(50), 40, batched=True, seed=0)
    assert study["g"].mean_variance.high < 0.2
    assert study["g"].step_variance.low < 1 < study["g"].step_variance.high < 1.2
