import runpy
import sys
from pathlib import Path

from tests.support.optional import need

SCRIPT = Path(__file__).parents[2] / "examples" / "primal_dual_convergence.py"


def test_plots_every_method(tmp_path, monkeypatch, capsys):
    need("matplotlib")
    picture = tmp_path / "convergence.png"
    sizes = ["--samples=150", "--groups=2", "--lam=10", "--steps=100"]
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, *sizes, f"--output={picture}"])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    gaps = [float(line.split()[-4]) for line in capsys.readouterr().out.splitlines()]
    assert len(gaps) == 8
    assert gaps[0] < 1e-8 < gaps[-1] < 1
    assert picture.read_bytes().startswith(b"\x89PNG")
