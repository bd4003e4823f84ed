import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fastopt_bench import cli, machine, operations
from fastopt_bench.registry import Case, Size
from fastopt_kernels.cores import usable_cores

ROOT = Path(__file__).parents[2]

FAMILY = """
from fastopt_bench.registry import Case, Contest, Rival, Size, Trial, operation
from fastopt_bench.targets import AtMost

@operation(
    Case(AtMost("extra_bytes", 1e9), n=Size(1_000_000)),
    Case(n=Size(50), long=True),
    Case(n=Size(7), device="cuda"),
)
def counting(n, device="cpu"):
    '''Counts.'''
    return Contest(lambda: Trial(lambda: n))

@operation(Case())
def faulty():
    return Contest(lambda: Trial(lambda: 1 / 0))
"""


@pytest.fixture
def bench(tmp_path, monkeypatch, capsys):
    """Runs the command line on a toy family, and leaves our threads alone."""
    (tmp_path / "toy.py").write_text(FAMILY)
    (tmp_path / "_helper.py").write_text("raise AssertionError('helpers are not families')")
    monkeypatch.setattr(operations, "__path__", [str(tmp_path)])
    monkeypatch.setattr(machine, "level_the_field", lambda threads: None)
    monkeypatch.chdir(tmp_path)

    def run(command):
        return cli.main(command.split()), *capsys.readouterr()

    yield run
    sys.modules.pop("fastopt_bench.operations.toy", None)


def test_one_operation_is_run_by_its_name(bench):
    status, out, err = bench("counting --tiny")
    assert (status, err) == (0, "")
    assert "counting n=64: Counts." in out


def test_a_failure_sets_the_status_after_the_rest_has_run(bench):
    status, out, _ = bench("toy --tiny")
    assert status == 1
    assert "counting n=64" in out and "faulty: FAILED in fastopt" in out


def test_list_shows_targets_and_long_cases_of_the_device(bench):
    assert bench("counting --list")[1].splitlines() == [
        "toy: counting n=1e6",
        "    extra memory at most 1 GB",
        "toy: counting n=50 (--long)",
    ]
    assert bench("--list --device cuda")[1] == "toy: counting n=7\n"


def test_a_run_is_saved_and_rendered_again_without_running(bench, tmp_path):
    status, out, _ = bench("counting -k n=1e6 --json run.json")
    assert status == 0 and "Targets: 1 held" in out
    (conditions,) = json.loads((tmp_path / "run.json").read_text("utf-8"))["conditions"]
    assert conditions["command"] == "python -m bench counting -k n=1e6 --json run.json"
    assert conditions["hardware"]["threads"] == str(usable_cores())
    assert {"python", "fastopt", "numpy"} <= conditions["versions"].keys()
    assert bench("--load run.json --markdown tables.md") == (0, out, "")
    assert "## Toy\n\n- `counting`: Counts." in (tmp_path / "tables.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("countng", "no operation or family 'countng'; choose from counting, faulty, toy"),
        ("-k n=50", "no cpu case is selected; they need --long"),
        ("-k nothing", "no cpu case is selected; --list shows them all"),
        ("--json missing/run.json", "there is no folder missing"),
        ("--load absent.json", "absent.json"),
        ("--threads 0", "--threads must be from 1 to"),
        ("--effort 0", "--effort must be at least 1"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused_before_any_timing(bench, command, message):
    status, out, err = bench(command)
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]


def test_scale_means_so_many_times_the_data():
    case = Case(n=Size(1000), side=Size(100, power=2), epochs=Size(5, tiny=1, power=0), k=3)
    assert case.name(scale=100) == "n=1e5 side=1000 epochs=5 k=3"
    assert case.name(tiny=True) == "n=64 side=64 epochs=1 k=3"


def python(script, **environment):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )


def test_threads_are_set_before_any_pool_starts_and_optional_packages_are_not_needed():
    done = python("""
        import sys
        for name in ("pathos", "dask", "distributed", "optax", "jax", "matplotlib", "torch"):
            sys.modules[name] = None
        from fastopt_bench.cli import main

        assert "numpy" not in sys.modules
        assert main(["--list", "--device", "cuda", "--threads", "1"]) == 0
        import fastopt_bench.runner, numba, threadpoolctl

        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        assert {numba.config.NUMBA_NUM_THREADS, *pools} == {1}
    """)
    assert (done.returncode, done.stderr) == (0, "")
    assert "adam_step n=1e8" in done.stdout


def test_without_a_card_cuda_is_refused_in_one_line():
    script = "import sys, fastopt_bench.cli; sys.exit(fastopt_bench.cli.main(['--device', 'cuda']))"
    done = python(script, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("bench: cannot time on a card, because CuPy")
