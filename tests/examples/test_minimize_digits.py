import runpy
import sys
from pathlib import Path

from tests.support.optional import need

SCRIPT = Path(__file__).parents[2] / "examples" / "minimize_digits.py"


def test_learns_and_resumes_from_its_checkpoint(tmp_path, monkeypatch, capsys):
    need("sklearn")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [SCRIPT.name, *arguments])
        runpy.run_path(str(SCRIPT), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    checkpoint = f"--checkpoint={tmp_path / 'digits.npz'}"
    whole = run("--maxiter=60")
    run("--maxiter=20", checkpoint)
    assert run("--maxiter=60", checkpoint) == whole[1:]
    assert float(whole[1].split()[-1].rstrip("%")) > 90
