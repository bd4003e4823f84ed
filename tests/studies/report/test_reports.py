import csv
import io
import json
import pickle
import re
import sys

import numpy as np
import pytest

from fastopt import studies
from tests.support.optional import need
from tests.support.study_helpers import assert_same_bits, in_parts, normal, small_samples

pytestmark = small_samples

AWKWARD = ["<b>&</b>", "=SUM(A1)", " @x", 'a,"b"\nc', r"_$\nope{$", "σ²"]


def at_point(names=("plain",), **options):
    estimators = dict.fromkeys(names, normal) | {"parts": in_parts}
    return studies.measure(estimators, [[1.0, 2.0]], n_samples=100, **options)


def along_paths(names=("plain",), **options):
    estimators = dict.fromkeys(names, normal) | {"shifted": lambda x, rng: normal(x, rng) + 5}
    defaults = {"replicates": 3, "objective": sum, "reference": lambda x: x, "seed": 0}
    return studies.compare(estimators, [1.0, 2.0], 6, **defaults | options)


def test_the_table_shows_figures_verdicts_and_warnings():
    study = along_paths(label="Trial")
    text, (value, low, high) = str(study), study["plain"].mean_variance
    plain, shifted = text.split("\n\n")[1].splitlines()[2:4]
    assert text.startswith("Trial: 3 replicates of 6 Adam steps")
    assert f"{value:.3g} [{low:.3g}, {high:.3g}]" in plain
    assert f"none found, at most {100 * study['plain'].relative_bias.high:.3g}%" in plain
    assert f"BIASED by {100 * study['shifted'].relative_bias.value:.3g}% [" in shifted
    for section in text.split("\n\n")[1:-1]:
        for title in re.split(r"\s{3,}", section.splitlines()[0])[1:]:
            assert f"\n  {title}: " in section
    assert "final sum" in text
    assert "not tested" in str(at_point())
    assert "Warning: 'g': a few samples" in str(studies.measure({"g": normal}, [0.0], n_samples=5))


def test_a_proven_bias_that_is_lost_in_other_noise_is_not_given_as_zero():
    def grad(x, rng):
        return x + rng.normal([0.01, 0], [0.001, 10])

    study = studies.measure({"g": grad}, [9.0, 9.0], n_samples=100, reference=np.copy, seed=0)
    assert f"BIASED by at most {100 * study['g'].relative_bias.high:.3g}%" in str(study)


def test_the_verdict_is_in_the_table_and_on_every_exported_row():
    estimators = {
        "sound": normal,
        "shifted": lambda x, rng: normal(x, rng) + 5,
        "stuck": lambda x, rng: normal(x, rng) * [1, 0],
        "truth": lambda x, rng: x,
    }
    study = studies.measure(estimators, [1.0, 2.0], n_samples=100, reference="truth", seed=0)
    verdicts = {"sound": "none found", "shifted": "biased", "stuck": "inconclusive", "truth": None}
    assert {name: found.bias_verdict for name, found in study.items()} == verdicts
    lines = str(study).split("\n\n")[1].splitlines()[2:6]
    for line, verdict in zip(lines, verdicts.values(), strict=True):
        assert (verdict or "reference") in line.lower()
    assert "inconclusive, at most " in study._repr_html_()
    for row in json.loads(study.to_json(table="components")):
        assert row["bias_verdict"] == verdicts[row["estimator"]]
    for row in csv.DictReader(io.StringIO(study.to_csv())):
        assert row["bias_verdict"] == (verdicts[row["estimator"]] or "")


def test_an_inconclusive_estimator_is_not_named_the_winner():
    estimators = {"sound": normal, "stuck": lambda x, rng: normal(x, rng) * [1, 0]}
    study = studies.measure(estimators, [1.0, 2.0], n_samples=100, reference=np.copy, seed=0)
    text = " ".join(str(study).split())
    assert "stuck, but its bias test is inconclusive. Lowest with no bias found: sound." in text


def test_names_stay_text():
    study = at_point(AWKWARD, label="<i>\x1b", reference=AWKWARD[0])
    page = study._repr_html_()
    assert "<b>" not in page
    assert "<i>" not in page
    assert "&lt;b&gt;&amp;&lt;/b&gt;</td>" in page
    assert "\x1b" not in str(study)
    names = {row["estimator"] for row in csv.DictReader(io.StringIO(study.to_csv()))}
    assert names == {"'=SUM(A1)", "' @x", AWKWARD[0], *AWKWARD[3:], "parts"}
    assert {row["estimator"] for row in json.loads(study.to_json())} == set(study)


@pytest.mark.parametrize("suffix", ["csv", "json"])
def test_pandas_reads_the_tables_as_they_are(suffix, tmp_path):
    pandas = need("pandas")

    def read(study, table):
        path = tmp_path / f"{table}.{suffix}"
        getattr(study, f"to_{suffix}")(path, table=table)
        return getattr(pandas, f"read_{suffix}")(path)

    study = at_point(["σ²"])
    summary = read(study, "summary").set_index(["estimator", "quantity"]).sort_index()
    assert set(summary.seed) == {study.seed}
    assert set(summary.n_samples) == {100}
    row = summary.loc["σ²", "mean_variance"][["value", "low", "high"]]
    np.testing.assert_allclose(np.ravel(row).astype(float), study["σ²"].mean_variance)
    assert list(summary.loc["parts", "part_mean_variance"].part) == ["noise", "signal"]
    components = read(study, "components").query("estimator == 'parts' and quantity == 'variance'")
    np.testing.assert_allclose(components.value, study["parts"].variance.ravel())

    study = along_paths(lr=0.25)
    curve = read(study, "curves").query("estimator == 'plain' and quantity == 'objective'")
    found = curve[["step", "value", "low", "high"]].to_numpy().T
    np.testing.assert_allclose(found, study["plain"].curves["objective"])
    assert set(curve.lr) == {0.25}


def test_pandas_keeps_a_long_seed_and_a_carriage_return():
    pandas = need("pandas")
    study = at_point(["a\r=1"], seed=2**127 + 1)
    from_csv = pandas.read_csv(io.StringIO(study.to_csv()))
    assert set(from_csv.estimator) == set(study)
    assert int(from_csv.seed[0]) == study.seed
    assert int(pandas.read_json(io.StringIO(study.to_json())).seed[0], 0) == study.seed


def test_each_row_carries_its_estimators_warnings():
    study = studies.measure({"few": normal, "exact": lambda x, rng: x}, [1.0], n_samples=5)
    warnings = {row["estimator"]: row["warnings"] for row in json.loads(study.to_json())}
    assert warnings["few"].startswith("a few samples dominate")
    assert warnings["exact"] is None


def test_json_is_strict():
    study = studies.measure({"exact": lambda x, rng: x}, [1.0], n_samples=5)
    rows = json.loads(study.to_json(), parse_constant=pytest.fail)
    assert [row["value"] for row in rows if row["quantity"] == "signal_to_noise"] == [None]


def test_unknown_tables_and_names_are_refused():
    study = at_point()
    with pytest.raises(ValueError, match="table must be one of"):
        study.to_csv(table="other")
    with pytest.raises(ValueError, match="no curves"):
        study.to_json(table="curves")
    with pytest.raises(KeyError, match="there are"):
        study["other"]


def test_a_study_can_be_pickled():
    study = along_paths()
    assert_same_bits(pickle.loads(pickle.dumps(study)), study)


def test_a_pickle_without_the_later_fields_still_reports():
    study = along_paths()
    for found in study.values():
        for field in ("leaves", "noise_scale", "relative_bias", "squared_bias"):
            del vars(found)[field]
    older = pickle.loads(pickle.dumps(study))
    assert "BIASED" in str(older).split("\n\n")[1]
    assert "mean_variance" in older.to_csv()


def test_the_plot_has_each_curve_with_its_band(tmp_path):
    need("matplotlib")
    study = along_paths([AWKWARD[4]])
    figure = study.plot(tmp_path / "study.png")
    assert (tmp_path / "study.png").read_bytes().startswith(b"\x89PNG")
    quantities = ("objective", "mean_variance", "norm_variance")
    for panel, quantity in zip(figure.axes, quantities, strict=True):
        assert len(panel.collections) == 2
        for line, found in zip(panel.lines, study.values(), strict=True):
            np.testing.assert_array_equal(line.get_data(), found.curves[quantity][:2])
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels == [r"_\$\nope{\$", "shifted (biased)"]


def test_plots_with_little_to_show():
    need("matplotlib")
    sparse = along_paths(objective=None, replicates=1, n_variance_samples=1, drive="plain")
    for study in (at_point(), sparse):
        figure = study.plot()
        assert len(figure.axes) == 2
        assert figure._repr_png_().startswith(b"\x89PNG")


def test_a_plot_without_matplotlib_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        at_point().plot()
