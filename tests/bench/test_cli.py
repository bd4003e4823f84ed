import json
import os
import platform
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from fastopt.cli import main as fastopt_main
from fastopt_bench import cli, machine, operations, results, selection, timing
from fastopt_bench.growth import growth_runs
from fastopt_bench.overrides import Overrides
from fastopt_bench.registry import Case, Size, discover
from fastopt_kernels.cores import usable_cores
from tests.support.optional import need

ROOT = Path(__file__).parents[2]

FAMILY = """
from typing import Literal

from fastopt_bench.registry import Case, Contest, Rival, Size, Trial, operation
from fastopt_bench.targets import AtMost

@operation(
    Case(AtMost("extra_bytes", 1e9), n=Size(1_000_000)),
    Case(n=Size(50), long=True),
    Case(n=Size(7), device="cuda"),
)
def counting(n, dtype: Literal["float32", "float64"] = "float32", device="cpu"):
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
    assert "counting n=64: Counts." in out and "these times mean nothing" in out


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
        ("countng", "no operation or family 'countng'; did you mean counting?"),
        ("counting --set n=3 dtype=float64", "to change a parameter, write --set dtype=float64"),
        ("-k n=50", "no cpu case is selected; they need --long"),
        ("-k nothing", "no cpu case is selected; no title holds 'nothing'; --list shows"),
        ("_helper", "to time your file, write _helper.py"),
        ("--json missing/run.json", "there is no folder missing"),
        ("--load absent.json", "absent.json"),
        ("--threads 0", "--threads must be from 1 to"),
        ("--effort 0", "--effort must be at least 1"),
        ("--set n", "--set takes NAME=VALUE"),
        ("--set n=1,048,576", "a comma separates values; write 1,048,576 without any"),
        ("--set n=1.5", "--set n must be a whole number above 0"),
        ("--set n=3,inf", "--set n must be a whole number above 0"),
        ("--set dtype=int8", "--set dtype must be one of float32, float64; got 'int8'"),
        ("counting --set m=3", "counting has no parameter 'm'; it has n, dtype"),
        ("--set n=3 --tiny", "--set cannot go with"),
        ("faulty --growth", "no selected case has a size that grows"),
        ("--plot sweep.txt", "cannot draw sweep.txt: it must end in .png"),
        ("absent.py", "there is no file absent.py"),
        ("--json toy.py", "will not write results to toy.py"),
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


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it is about glibc's allocator")
def test_temporaries_cost_no_page_faults_even_in_the_first_case():
    done = python("""
        import resource
        from fastopt_bench.machine import level_the_field

        def faults():
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            [bytearray(4_000_000) for _ in range(5)]
            return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

        level_the_field(1)
        print([faults() for _ in range(3)][-1])
    """)
    assert int(done.stdout) < 100


def test_without_a_card_cuda_is_refused_in_one_line():
    script = "import sys, fastopt_bench.cli; sys.exit(fastopt_bench.cli.main(['--device', 'cuda']))"
    done = python(script, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith("python -m bench: error: cannot time on a card, because CuPy")


@pytest.mark.parametrize(
    ("text", "found"),
    [("n=1000000", "n=1e6"), ("n=10e5", "n=1e6"), ("n=5e1", "n=50 (--long)"), ("n=5", None)],
)
def test_a_size_is_found_by_its_value(bench, text, found):
    lines = bench(f"--list -k {text}")[1].splitlines()
    assert lines[:1] == ([f"toy: counting {found}"] if found else [])


def test_set_changes_parameters_and_keeps_only_the_targets_that_still_apply(bench):
    _, out, _ = bench("counting --list --set n=12345,1e6 --set dtype=float32,FLOAT64")
    assert out.splitlines() == [
        "toy: counting n=12345 dtype=float32",
        "toy: counting n=12345 dtype=float64",
        "toy: counting n=1e6 dtype=float32",
        "    extra memory at most 1 GB",
        "toy: counting n=1e6 dtype=float64",
    ]


def test_growth_times_one_case_of_each_operation_at_two_sizes(bench, monkeypatch):
    monkeypatch.setattr(timing, "BRIEF", timing.GLANCE)
    status, out, _ = bench("--growth --json run.json")
    heading, row = (line.split() for line in out.splitlines())
    assert (status, heading[:2]) == (0, ["grown", "to"])
    assert row[:4] == ["counting", "n=1e6", "n=1e7", "10×"]
    assert bench("--load run.json --growth") == (0, out, "")


def test_a_case_too_large_or_slow_to_grow_starts_from_a_tenth():
    names = ["adam_step", "clipped_adamw", "total_variation", "variance_study"]
    runs = growth_runs(selection.Selection(names).cases(discover(), device="cpu", long=True))
    sizes = " ".join(run.case.name(run.scale) for run in runs)
    assert sizes == "n=1e6 n=1e7 n=3e6 n=3e7 n=1000 n=1e4"


def test_the_installed_command_starts_with_one_table_of_the_headline(bench, monkeypatch, capsys):
    monkeypatch.setattr(selection, "HEADLINE", ["counting n=1e6"])
    assert fastopt_main(["bench", "--set", "n=3,4", "--json", "run.json"]) == 0
    heading, first, second, _, explanation, *_ = capsys.readouterr().out.splitlines()
    assert heading.split() == ["time"]
    assert (first.split()[:2], second.split()[:2]) == (["counting", "n=3"], ["counting", "n=4"])
    assert explanation.startswith("The limit is")
    assert "fastopt bench --set" in Path("run.json").read_text("utf-8")


def test_every_headline_names_a_quick_case():
    chosen = selection.Selection(headline=True).cases(discover(), device="cpu", long=False)
    titles = [f"{operation.name} {case.name()}" for operation, case, _ in chosen]
    assert sorted(titles) == sorted(selection.HEADLINE)


@pytest.mark.parametrize(
    ("setting", "kept", "left_out"),
    [("dtype=bfloat16", "adam_step", "gradient_stats"), ("n=1e6", "lbfgs_product", "bfgs_update")],
)
def test_set_alone_leaves_out_the_headline_cases_that_it_does_not_suit(setting, kept, left_out):
    asked = selection.Selection(overrides=Overrides.parse([setting]), headline=True)
    names = {run.operation.name for run in asked.cases(discover(), device="cpu", long=False)}
    assert kept in names and left_out not in names


def test_the_manuals_own_kernel_is_swept_checked_and_drawn(bench, tmp_path, monkeypatch):
    need("matplotlib")
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr(timing.Effort, "times", lambda self, factor: timing.GLANCE)
    manual = (ROOT / "docs/benchmarking.md").read_text("utf-8")
    (tmp_path / "my kernel.py").write_text(re.search(r"```python\n(.*?)```", manual, re.S)[1])
    command = ["my kernel.py", "--set", "n=1e2,1e3", "--json", "run.json", "--plot", "sweep.png"]
    assert cli.main(command) == 0

    cases = results.load([tmp_path / "run.json"]).cases
    assert [list(case.figures) for case in cases] == [["my_axpy", "numpy", "limit"]] * 2
    assert all(case.figures["my_axpy"]["error"] < 1e-6 for case in cases)
    from fastopt_bench.sweep_plot import draw_sweeps

    (axes,) = draw_sweeps(cases).axes
    ours, _, limit = axes.lines
    assert (axes.get_ylabel(), limit.get_label()) == ("GB/s", "limit")
    assert list(ours.get_xdata()) == [100, 1000]
    assert ours.get_ydata()[1] == pytest.approx(12e-6 / cases[1].figures["my_axpy"]["seconds"])
    assert (tmp_path / "sweep.png").read_bytes().startswith(b"\x89PNG")


NAMES = "from fastopt.bench import *\n"


def test_a_users_kernel_is_judged_against_a_rival_named_fastopt(bench, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "versus.py").write_text(
        NAMES + "@operation(Case(Speedup(3, over='fastopt'), once=True))\n"
        "def mine():\n"
        "    theirs = Rival('fastopt', lambda: Trial(lambda: Report(seconds=4)))\n"
        "    return Contest(lambda: Trial(lambda: Report(seconds=1)), [theirs])\n"
    )
    status, out, _ = bench("versus.py")
    assert status == 0 and "mine is" in out
    assert "held: at least 3× fastopt (4.00×)" in out


RETURNING = NAMES + "@operation(Case())\ndef f(): return "


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1", "has no function that is decorated"),
        ("x = (", "SyntaxError"),
        ("\n1 / 0", 'mistaken.py", line 2'),
        (NAMES + "@operation\ndef f(): ...", "takes one or more cases"),
        (NAMES + "Case(Size(5))", "name a parameter"),
        (RETURNING + "None", "f must return a Contest; got NoneType"),
        (RETURNING + "bytes(2**62)", "FAILED in the case: out of memory."),
        (RETURNING + "Contest(int)", "return a Trial; got int"),
        (RETURNING + "Contest(Trial(int))", "Contest's ours must be a function"),
        (RETURNING + "Contest(lambda: Trial(1))", "Trial's run must be a function"),
        (RETURNING + "Contest(int, Rival('a', int))", "rivals must be a list of Rival; got Rival"),
        (RETURNING + "Rival('a', int, needs='scipy')", "needs must be a list of str; got str"),
        (RETURNING + "Contest(int, limit=Sweep(5, 1))", "limit must be made by byte_limit"),
        (RETURNING + "byte_limit(Sweep(5), dtype='float32')", "the sweeps move no bytes"),
        (RETURNING + "Contest(lambda: Trial(lambda: None), exact=int)", "nothing to compare"),
        (RETURNING + "Contest(int, needs=['absent'])", "nothing was timed, because absent is not"),
    ],
)
def test_a_mistake_in_a_users_file_is_named(bench, tmp_path, monkeypatch, source, message):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (tmp_path / "mistaken.py").write_text(source)
    status, out, err = bench("mistaken.py")
    assert status > 0 and message in out + err
    assert "runner.py" not in out + err
