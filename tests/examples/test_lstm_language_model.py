import math
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.support.optional import need

SCRIPT = Path(__file__).parents[2] / "examples" / "lstm_language_model.py"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    need("torch")
    need("matplotlib")
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--width=8", *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_every_optimizer_learns_from_the_default_text(run):
    def held_out_losses(steps):
        return list(map(float, re.findall(r"held out (\S+)", run(f"--steps={steps}"))))

    before, after = held_out_losses(1), held_out_losses(40)
    assert len(after) == 4
    assert all(0 < late < early < math.inf for early, late in zip(before, after, strict=True))
    assert Path("lstm.png").read_bytes().startswith(b"\x89PNG")


def test_takes_a_text_file_that_is_long_enough(run, capsys):
    Path("text.txt").write_text("αβγ" * 110, encoding="utf-8")
    assert "330 characters of 3 kinds" in run("--text=text.txt", "--steps=1")
    Path("text.txt").write_text("abc" * 109)
    with pytest.raises(SystemExit):
        run("--text=text.txt")
    assert "at least 330" in capsys.readouterr().err
