"""The first check: every kernel compiles for real cards, into the code that we meant."""

import importlib
import pkgutil

import pytest

import fastopt_kernels.cuda
from fastopt_kernels import selfcheck
from fastopt_kernels.formulas.first_order import FORMULAS
from fastopt_kernels.selfcheck.first_order import amsgrad_many_settings
from tests.cuda import tables
from tests.support import ptx
from tests.support.optional import need

runtime = need("fastopt_kernels.cuda.runtime")
faulty = need("tests.cuda.faulty")


@pytest.mark.parametrize("architecture", ptx.ARCHITECTURES, ids="sm_{}".format)
@pytest.mark.parametrize("dtype", selfcheck.DTYPES)
@pytest.mark.parametrize("case", selfcheck.all_cases(), ids=lambda case: case.name)
def test_kernels_compile_cleanly(case, dtype, architecture):
    assert ptx.compile_check(case, dtype, [architecture]) == []


# The copy between layouts is CuPy's own.
@pytest.mark.parametrize("family", sorted({*selfcheck.families()} - {"layouts"}))
def test_every_family_has_cases_that_launch_kernels_of_its_own(family):
    launches = [ptx.trace(case, "float32")[1] for case in selfcheck.cases_of(family)]
    assert {kernel.name.partition(".")[0] for each in launches for kernel, _ in each} - {
        "reduction"
    }


def test_every_kernel_is_launched_by_some_case():
    package = fastopt_kernels.cuda
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{package.__name__}.{module.name}")
    ours = [
        kernel
        for kernel in runtime.KERNELS
        if kernel.dispatcher.py_func.__module__.startswith(package.__name__)
    ]
    launched = {
        kernel for case in selfcheck.all_cases() for kernel, _ in ptx.trace(case, "float32")[1]
    }
    assert ours
    assert [kernel.name for kernel in ours if kernel not in launched] == []


@pytest.mark.parametrize("dtype", selfcheck.DTYPES)
def test_steps_and_scaling_move_every_array_16_bytes_at_a_time(dtype):
    written = {"norms.scale": 1, "norms.scale_one": 1}
    for formula in FORMULAS:
        for name in (formula.__name__, f"{formula.__name__}_many"):
            written[f"first_order.{name}"] = formula.function.__code__.co_argcount - 2
    cases = {case.name: case for case in selfcheck.all_cases()}
    for name, count in written.items():
        accesses = ptx.accesses(ptx.build(*ptx.trace(cases[name], dtype)[1][0], 90).ptx)
        assert accesses.count(("st", 16)) >= count, name
        assert accesses.count(("ld", 16)) >= count + name.startswith("first_order"), name


@pytest.mark.parametrize("dtype", selfcheck.DTYPES)
def test_a_step_with_many_settings_still_runs_two_blocks_on_a_multiprocessor(dtype):
    (launch,) = ptx.trace(amsgrad_many_settings, dtype)[1]
    assert ptx.build(*launch, 90).registers <= 2 * ptx.MOST_REGISTERS


def test_a_streaming_kernel_is_held_to_its_registers():
    case = next(case for case in selfcheck.all_cases() if case.name == "first_order.adam")
    built = ptx.build(*ptx.trace(case, "float32")[1][0], 90)
    assert ptx.faults(built._replace(registers=65), "float32") == [
        "first_order.step_one uses over 64 registers on sm_90"
    ]


def test_a_sound_kernel_passes_and_its_resources_are_read():
    case = faulty.BY_NAME["sound"]
    assert ptx.compile_check(case, "float32") == []
    (launch,) = ptx.trace(case, "float32")[1]
    built = ptx.build(*launch, 90)
    assert ".target sm_90" in built.ptx
    assert 0 < built.registers <= 32
    assert built.shared_bytes >= 4 * runtime.BLOCK


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("float64_leak", "does float64 arithmetic on float32 arrays"),
        ("local_array", "uses local memory"),
        ("one_load_at_a_time", "loads under 16 bytes at once"),
    ],
)
def test_planted_faults_are_caught(name, fault):
    assert ptx.compile_check(faulty.BY_NAME[name], "float32") == [
        f"faulty.{name} {fault} on sm_{architecture}" for architecture in (80, 90)
    ]


def test_the_documented_tables_are_up_to_date():
    """Registers vary with the compiler's version, so only the kernels' names are held to."""
    page, advice = tables.PAGE.read_text("utf-8"), "run `python -m tests.cuda.tables`"
    assert page == tables.with_table(page, "operations", tables.operations_table()), advice
    for case in selfcheck.all_cases():
        for kernel, _ in ptx.trace(case, "float32")[1]:
            assert f"| `{kernel.name}` |" in page, advice
