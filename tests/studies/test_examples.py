import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.optional import need
from tests.support.study_helpers import ROOT, small_samples

pytestmark = small_samples


@pytest.fixture
def example(monkeypatch, capsys):
    def run(name, arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments.split()])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


def test_torch_estimators_agree_with_the_exact_gradient_unless_clipped(example):
    need("torch"), need("sklearn")
    lines = example("torch_estimators.py", "--steps 10 --replicates 2")
    biased = [line.split()[0] for line in lines if "BIASED by" in line]
    assert biased == ["clipped"]
    assert sum("none found" in line for line in lines) == 2


def table(lines):
    """A Markdown table's rows, each as a dict by column."""
    titles, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(titles, row, strict=True)) for row in rows]


def share(cell):
    return float(cell.removesuffix("%")) / 100


@pytest.mark.parametrize("arguments", ["points --repeats 6", "paths --steps 3 --repeats 6"])
def test_interval_coverage_finds_about_the_nominal_rates(example, arguments):
    rows = table(example("interval_coverage.py", arguments))
    rates = {title: np.mean([share(row[title]) for row in rows]) for title in list(rows[0])[2:]}
    for title in ("mean variance held", "norm variance held", "ratio held"):
        assert rates[title] > 0.8
    assert rates["missed with no warning"] < 0.1
    assert rates["false alarms"] < 0.1
    assert all(row["reparam flagged"] == "100.0%" for row in rows if "jump" in row["problem"])


def test_interval_coverage_counts_misses_warnings_and_alarms(capsys):
    script = runpy.run_path(str(ROOT / "examples" / "interval_coverage.py"))

    class Result(dict):
        warnings = ("'boundary': a few samples dominate.",)

    def estimate(low, p_value):
        """Its mean variance and ratio lie above `low`, and its norm variance near 1."""
        interval = (low + 1, low, low + 2)
        return SimpleNamespace(
            mean_variance=interval,
            mean_variance_ratio=interval,
            norm_variance=(1, 0, 2),
            bias_p_value=p_value,
        )

    results = [
        Result(score=estimate(0, 0.5), reparam=estimate(5, 0.0), boundary=estimate(5, 0.04)),
        Result(score=estimate(0, 0.5), reparam=estimate(0, 0.2), boundary=estimate(5, 0.06)),
    ]
    truth = {(name, quantity): 1 for name in results[0] for quantity in script["QUANTITIES"]}
    del truth["score", "mean_variance_ratio"]
    script["print_header"]("problem", "size", *script["COLUMNS"])
    script["print_row"]("one jump", "mixed", results, truth)
    (row,) = table(capsys.readouterr().out.splitlines())
    expected = [3 / 6, 1, 1 / 4, 2 / 6, 2 / 16, 1 / 4, 1 / 2]
    assert [share(row[title]) for title in script["COLUMNS"]] == pytest.approx(expected, abs=1e-3)


def test_interval_coverage_accuses_only_the_biased_estimator(example):
    need("sklearn")
    rows = table(example("interval_coverage.py", "bias --repeats 3"))
    accused = {row["estimator"]: row["2,000 samples"].split(" / ")[0] for row in rows}
    assert accused.pop("digits, clipped (biased)") == "100.0%"
    assert set(accused.values()) == {"0.0%"}
    assert rows[0]["100 samples"] == "0.0% / 100.0%"


def test_the_discrete_vae_trades_bias_for_variance(example, tmp_path):
    need("torch"), need("sklearn"), need("matplotlib")
    lines = example("discrete_vae.py", f"--steps 30 --samples 40 --plot {tmp_path / 'vae.png'}")
    biased = [line.split()[0] for line in lines if "BIASED by" in line]
    assert biased == ["straight-through", "gumbel-softmax"]
    _, variances, biases = np.array([line.rstrip("%").split() for line in lines[-7:]], float).T
    assert (np.diff(variances) < 0).all()
    assert biases[-1] > 2 * biases[1]
    assert (tmp_path / "vae.png").read_bytes().startswith(b"\x89PNG")
