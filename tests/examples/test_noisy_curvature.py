import runpy
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "examples" / "noisy_curvature.py"


def test_damping_keeps_both_approximations_bounded(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--updates=60"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    _, undamped, damped = (line.split() for line in capsys.readouterr().out.splitlines())
    for column in (2, 4):
        assert float(damped[column]) < 20 < 1e4 < float(undamped[column])
