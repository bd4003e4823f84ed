import json
import socket
import subprocess
import sys

import pytest

from fastopt import studies
from fastopt.cli import main, study
from tests.support.cluster import shared_client
from tests.support.optional import need
from tests.support.study_helpers import small_samples

OWN = """
import numpy as np

SCALE = 2.0

def noisy(x, rng):
    return x + SCALE * rng.standard_normal(x.shape)

def failing(x, rng):
    raise RuntimeError("two\\nlines")

class Bowl:
    x0 = np.array([[1.0, 2.0]])
    estimators = {"noisy": noisy, "shifted": lambda x, rng: noisy(x, rng) + 9}
    def gradient(self, x): return x
    def objective(self, x): return float((x * x).sum() / 2)

bowl = Bowl()
plain = {"x0": [1.0], "estimators": {"noisy": noisy}}
broken = {"x0": [1.0], "estimators": {"bad": failing}}
def make(): return plain
def unmakeable(): return 1 / 0
"""


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `fastopt study` in a folder that holds own.py, and gives its status and both outputs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "typo.py").write_text("import numpy\nnumpy.zeroes(3)\n")

    def run(arguments):
        try:
            status = main(["study", *arguments.split()])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def variances(text):
    """The tables that hold no times."""
    return text.split("\n\n")[1:3]


def test_the_default_run_needs_no_extras_and_shows_the_bias(tmp_path):
    script = """
import runpy, sys
sys.modules.update(dict.fromkeys(["matplotlib", "dask", "distributed", "torch", "pandas", "cupy"]))
sys.argv = ["fastopt", "study"]
runpy.run_module("fastopt", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    score, reparam, boundary = variances(done.stdout)[0].splitlines()[2:5]
    assert ["BIASED" in row for row in (score, reparam, boundary)] == [False, True, False]
    assert float(reparam.split()[1]) < float(boundary.split()[1]) < float(score.split()[1])
    assert "final ELBO" in done.stdout
    assert "reparam, but it is BIASED. Lowest with no bias found: boundary." in done.stdout
    assert "Warning" not in done.stdout


@small_samples
def test_options_reach_the_study(command):
    status, out, _ = command(
        "oblique-jump --steps 7 --lr 0.3 --samples 2 --variance-samples 5 --replicates 2 --seed 9 "
        "--drive boundary --baseline reparam --reference boundary --estimators boundary,reparam "
        "--x0=-1,0,1,0 --per-sample"
    )
    problem = studies.ObliqueJump()
    estimators = {name: problem.estimators[name] for name in ("boundary", "reparam")}
    options = {"lr": 0.3, "n_samples": 2, "n_variance_samples": 5, "replicates": 2, "seed": 9}
    options |= {"drive": "boundary", "baseline": "reparam", "reference": "boundary"}
    expected = studies.compare(estimators, [-1, 0, 1, 0], 7, maximize=True, **options)
    assert status == 0
    assert variances(out) == variances(str(expected))


def test_out_holds_the_tables_and_the_plot(command, tmp_path):
    need("matplotlib")
    (tmp_path / "days.csv").write_text("day,count\n1,9\n2,8\n3,1\n4,2\n")
    status, out, err = command("--counts days.csv --stride 2 --steps 5 --replicates 2 --out a/b")
    assert (status, err) == (0, "")
    assert out.startswith("Change point in days.csv (4 counts, sum 20, stride 2)")
    tables = {f"{t}.{s}" for t in ("summary", "components", "curves") for s in ("csv", "json")}
    assert {path.name for path in tmp_path.glob("a/b/*")} == tables | {"summary.txt", "study.png"}
    assert out.startswith((tmp_path / "a/b/summary.txt").read_text())
    start = json.loads((tmp_path / "a/b/curves.json").read_text())
    problem = studies.ChangePoint([9, 8, 1, 2], stride=2)
    assert {row["value"] for row in start if row["step"] == 0} == {problem.elbo(problem.x0)}


def test_out_without_matplotlib(command, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    status, out, err = command("--measure 50 --out results")
    assert (status, out) == (1, "")
    assert "--no-plot" in err
    assert command("--measure 50 --out results --no-plot")[0] == 0
    assert (tmp_path / "results" / "summary.csv").is_file()


@pytest.mark.parametrize("name", ["Bowl", "bowl", "plain", "make"])
def test_a_users_own_problem(command, name):
    status, out, _ = command(f"own.py:{name} --steps 20 --lr 0.1 --replicates 2")
    assert status == 0
    assert "16 for its variance" in " ".join(out.split())
    assert 3 < float(variances(out)[0].splitlines()[2].split()[1]) < 5
    if name.lower() == "bowl":
        assert "BIASED by" in out
        assert float(out.split("\n\n")[3].splitlines()[2].split()[1]) < 2.5  # It minimised.


def test_a_users_own_problem_on_processes_and_on_a_scheduler(command):
    arguments = "own.py:bowl --measure 100"
    serial = variances(command(arguments)[1])
    assert variances(command(f"{arguments} --workers 2")[1]) == serial
    address = shared_client().scheduler.address
    assert variances(command(f"{arguments} --scheduler {address}")[1]) == serial


def test_a_scheduler_that_does_not_answer(command, monkeypatch):
    need("distributed")
    monkeypatch.setattr(study, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        status, _, err = command(f"--scheduler tcp://127.0.0.1:{silent.getsockname()[1]}")
    assert (status, err.count("\n")) == (1, 1)
    assert "cannot reach a Dask scheduler" in err


def test_a_checkpoint_is_used_and_guards_its_settings(command):
    arguments = "--steps 5 --replicates 2 --checkpoint saved.npz"
    assert command(arguments) == command(arguments)
    status, _, err = command(f"{arguments} --lr 0.5")
    assert status == 1
    assert "lr was 0.02 and is now 0.5" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "there is no problem 'nothing'"),
        ("own.py", "FILE.py:NAME"),
        ("absent.py:problem", "there is no file absent.py"),
        ("own.py:absent", "defines nothing named 'absent'"),
        ("own.py:SCALE", "has no estimators"),
        ("own.py:unmakeable", "own.py, line 22: ZeroDivisionError"),
        ("own.py:broken", "estimator 'bad' raised RuntimeError: two lines"),
        ("typo.py:problem", "typo.py, line 2: AttributeError"),
        ("--steps 0", "--steps: must be a whole number, at least 1"),
        ("--samples many", "--samples: must be a whole number"),
        ("--lr nan", "--lr: must be a number"),
        ("--lr 1e6 --steps 9", "step 1: "),
        ("--workers 0", "workers must be"),
        ("--workers 2 --scheduler x", "not both"),
        ("--drive other", "drive must be one of"),
        ("--estimators score,other", "--estimators must be one of"),
        ("--x0 1,2", "the problem needs 6"),
        ("--x0 1,b", "finite numbers"),
        ("--measure 9 --steps 9", "--measure takes no steps"),
        ("--counts absent.csv", "No such file or directory: 'absent.csv'"),
        ("--column count", "--counts, which is missing"),
        ("one-jump --stride 2", "are for the problem change-point"),
        ("--out own.py --no-plot", "cannot make the folder"),
        ("--checkpoint own.py", "not a fastopt state file"),
        ("--unknown", "unrecognized arguments"),
    ],
)
def test_a_mistake_gets_one_line(command, arguments, message):
    status, out, err = command(arguments)
    assert status in (1, 2)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_traceback_lets_the_error_through(command):
    with pytest.raises(RuntimeError) as caught:
        command("own.py:broken --traceback")
    assert str(caught.value.__cause__) == "two\nlines"


def test_ctrl_c_gets_one_line(command, tmp_path):
    (tmp_path / "slow.py").write_text("raise KeyboardInterrupt")
    assert command("slow.py:problem") == (130, "", "fastopt study: interrupted\n")
