import runpy
import sys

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
    biased = [line.split()[0] for line in lines if "BIASED (" in line]
    assert biased == ["clipped"]
    assert sum("none found" in line for line in lines) == 2


@pytest.mark.parametrize(("arguments", "rows"), [("points", 8), ("paths --steps 2", 4)])
def test_interval_coverage_prints_its_table(example, arguments, rows):
    lines = example("interval_coverage.py", f"{arguments} --repeats 2")
    assert len(lines) == 2 + rows
    assert all(line.count("%") == 7 for line in lines[2:])
