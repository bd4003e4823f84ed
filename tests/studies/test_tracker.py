import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fastopt
from fastopt import studies
from tests.support.optional import need
from tests.support.study_helpers import assert_same_bits, in_parts, small_samples

pytestmark = small_samples

POINTS = {0.1: [1.0, 1.0], 0.5: [2.0, 2.0], 2.0: [3.0, 3.0]}


def scaled(x, rng, *k):
    return x * (1 + rng.standard_normal((*k, 2)))


def long(x, rng, *k):
    return scaled(x, rng, *k) + x / 2


def tracked(points=POINTS, estimators=None, **options):
    options = {"n_samples": 200, "reference": np.copy, "seed": 0} | options
    tracker = studies.Tracker(estimators or {"scaled": scaled, "long": long}, **options)
    return [tracker.record(step, x) for step, x in points.items()], tracker


@pytest.mark.parametrize("options", [{}, {"batched": True}, {"reference": "scaled"}], ids=str)
def test_the_result_averages_the_records_and_plots_each(options):
    records, tracker = tracked(**options)
    result, options = tracker.result(), {"reference": np.copy} | options
    estimators = {"scaled": scaled, "long": long}
    first = studies.measure(estimators, POINTS[0.1], n_samples=200, seed=0, **options)
    assert_same_bits(records[0], first)
    found = result["long"]
    for quantity in ("mean_variance", "norm_variance", "noise_scale", "relative_bias"):
        steps, *columns = found.curves[quantity]
        assert steps.tolist() == list(POINTS)
        assert_array_equal(np.transpose(columns), [getattr(r["long"], quantity) for r in records])
    assert found.mean_variance.value == pytest.approx(found.curves["mean_variance"].value.mean())
    assert_allclose(found.bias, np.mean([record["long"].bias for record in records], axis=0))
    assert found.bias_verdict == "biased"
    assert found.relative_bias.value == pytest.approx(0.5, abs=0.12)
    assert result["scaled"].bias_verdict in (None, "none found")
    assert "at each of 3 recorded points" in str(result)
    assert {row["step"] for row in json.loads(result.to_json(table="curves"))} == set(POINTS)


def test_the_averages_intervals_hold_however_the_points_differ():
    found = [tracked(n_samples=64, seed=seed, estimators={"g": long})[1] for seed in range(30)]
    found = [tracker.result()["g"] for tracker in found]
    for quantity, truth in {"mean_variance": 14 / 3, "relative_bias": 0.5}.items():
        _, low, high = np.transpose([getattr(each, quantity) for each in found])
        assert np.mean((low < truth) & (truth < high)) > 0.85
        assert np.median(high / low) < 2


def test_records_have_streams_of_their_own_and_share_no_memory():
    (first, second), tracker = tracked({1: [1.0, 1.0], 2: [1.0, 1.0]})
    assert first["long"].mean_variance != second["long"].mean_variance
    before = tracker.result()
    for array in (second["long"].variance, second["long"].bias, tracker.result()["long"].bias):
        array[:] = 0
    assert_same_bits(tracker.result(), before)


def test_a_refused_or_failed_record_keeps_nothing():
    def fragile(x, rng):
        return in_parts(x, rng) if x[0] == 7 else scaled(x, rng) / (x[0] - 8)

    options = {"estimators": {"g": fragile}}
    _, tracker = tracked({1: [1.0, 1.0]}, **options)
    for step, x, error, message in [
        (1, [1.0, 1.0], ValueError, "above the latest, 1"),
        (np.nan, [1.0, 1.0], ValueError, "step"),
        ("2", [1.0, 1.0], TypeError, "step"),
        (2, [1.0], ValueError, "x has shape"),
        (2, [np.inf, 1.0], ValueError, "finite"),
        (2, [7.0, 1.0], ValueError, "all must have the same"),
        (2, [8.0, 1.0], fastopt.SamplingError, "inf at flat index"),
    ]:
        with np.errstate(all="ignore"), pytest.raises(error, match=message):
            tracker.record(step, x)
    tracker.record(2, [2.0, 2.0])
    _, unbroken = tracked({1: [1.0, 1.0], 2: [2.0, 2.0]}, **options)
    assert_same_bits(tracker.result(), unbroken.result())


def test_a_record_that_cannot_be_saved_keeps_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    path = tmp_path / "tracker.npz"
    _, tracker = tracked(checkpoint=path)
    monkeypatch.setattr("fastopt._state.checkpoint.save_state", full_disk)
    for _ in ("with the file", "without it"):
        with pytest.raises(OSError, match="no space"):
            tracker.record(3, [1.0, 1.0])
        assert_same_bits(tracker.result(), tracked()[1].result())
        path.unlink(missing_ok=True)


def test_sums_that_took_half_a_record_are_never_reported(monkeypatch):
    def out_of_memory(*_):
        raise MemoryError

    _, tracker = tracked()
    monkeypatch.setattr("fastopt.studies.inference.moments.Moments.merge", out_of_memory)
    with pytest.raises(MemoryError):
        tracker.record(3, [1.0, 1.0])
    with pytest.raises(RuntimeError, match="spoilt the sums"):
        tracker.result()


@pytest.mark.parametrize("options", [{}, {"batched": True}], ids=str)
@pytest.mark.parametrize("reference", [np.copy, "scaled"])
def test_blocks_of_components_give_the_figures_of_the_whole(reference, options, monkeypatch):
    whole = tracked(reference=reference, **options)[1].result()["long"]
    monkeypatch.setattr("fastopt.studies.inference.moments._NARROWEST_BLOCK", 1)
    blocked = tracked(reference=reference, **options)[1].result()["long"]
    for name in ("bias", "bias_p_value", "relative_bias", "noise_scale", "step_variance"):
        if getattr(whole, name) is not None:
            assert_allclose(getattr(blocked, name), getattr(whole, name), rtol=1e-9)


def test_mistakes_show_before_the_first_record():
    for change in [{"n_samples": 1}, {"reference": "h"}, {"workers": 0}, {"batch_size": 2}]:
        with pytest.raises(ValueError, match=next(iter(change))):
            tracked({}, **change)
    with pytest.raises(ValueError, match="no records"):
        tracked({})[1].result()


@pytest.mark.parametrize("resumed_from", [0, 1, 2])
def test_a_checkpoint_goes_on_from_any_earlier_step(resumed_from, tmp_path):
    path, points = tmp_path / "tracker.npz", list(POINTS.items())
    tracked(dict(points[:2]), checkpoint=path)
    _, resumed = tracked(dict(points[resumed_from:]), checkpoint=path, seed=None)
    assert_same_bits(resumed.result(), tracked()[1].result())


def test_a_checkpoint_of_another_loop_is_refused_and_kept(tmp_path):
    path = tmp_path / "tracker.npz"
    tracked(checkpoint=path)
    before = path.read_bytes()
    for points, options, message in [
        ({3: [1.0, 1.0]}, {"n_samples": 100}, "n_samples was 200"),
        ({0.3: [1.0, 1.0]}, {}, "without a record at 0.3"),
        ({0.5: [1.0, 1.0]}, {}, "now has another variance"),
    ]:
        with pytest.raises(ValueError, match=message):
            tracked(points, checkpoint=path, **options)
    assert path.read_bytes() == before


def test_the_plot_has_the_sizes_too():
    need("matplotlib")
    figure = tracked(reference="scaled")[1].result().plot()
    assert [len(panel.lines) for panel in figure.axes] == [2, 2, 2, 1]
    assert figure._repr_png_().startswith(b"\x89PNG")
