import re
import runpy
import sys
from pathlib import Path

import pytest

import fastopt
from tests.support.optional import need

SCRIPT = Path(__file__).parents[2] / "examples" / "lstm_bfloat16.py"


def test_stochastic_rounding_follows_float32_where_rounding_to_nearest_lags(monkeypatch, capsys):
    need("torch")
    need("matplotlib")
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--width=8", "--steps=100", "--seeds=1"])
    with fastopt.use_backend("generic"):
        runpy.run_path(str(SCRIPT), run_name="__main__")
    printed = capsys.readouterr().out
    wide, nearest, ours = map(float, re.findall(r"mean (\S+)", printed))
    assert ours == pytest.approx(wide, abs=(nearest - wide) / 4)
    memory = list(map(int, re.findall(r"optimizer (\d+) kB", printed)))
    assert memory[1:] == pytest.approx([memory[0] / 2] * 2, abs=1)
