import runpy
import sys

import numpy as np
import pytest

from fastopt import studies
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
    biased = [line.split()[0] for line in lines if "BIASED (" in line]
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
    problem = studies.OneJump()
    options = {"reference": problem.gradient, "batched": True, "seed": 0}
    # Only the study of 16 samples has warnings, and it has one for each estimator.
    results = [
        studies.measure(problem.batched_estimators, [0.0], n_samples=n, **options)
        for n in (16, 1000)
    ]
    # The true variances are 76.7, 1 and 1, so the last one, and its ratio, must be missed.
    truth = script["truths"](results[1:], (76.74722, 1.0, 1e6))
    script["print_header"]("problem", "size", *script["COLUMNS"])
    script["print_row"]("one jump", "mixed", results, truth)
    (row,) = table(capsys.readouterr().out.splitlines())
    expected = [4 / 6, 1, 2 / 4, 3 / 6, 2 / 16, 0, 1]
    assert [share(row[title]) for title in script["COLUMNS"]] == pytest.approx(expected, abs=1e-3)


def test_interval_coverage_accuses_only_the_biased_estimator(example):
    need("sklearn")
    rows = table(example("interval_coverage.py", "bias --repeats 3"))
    accused = {row["estimator"]: row["2,000 samples"].split(" / ")[0] for row in rows}
    assert accused.pop("digits, clipped (biased)") == "100.0%"
    assert set(accused.values()) == {"0.0%"}
    assert rows[0]["100 samples"] == "0.0% / 100.0%"
