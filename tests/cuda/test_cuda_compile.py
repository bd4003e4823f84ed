"""The first check: every kernel compiles for real cards, into the code that we meant."""

import importlib
import pkgutil

import pytest

import fastopt_kernels.cuda
from fastopt_kernels import selfcheck
from tests.cuda import tables
from tests.support import ptx
from tests.support.optional import need

runtime = need("fastopt_kernels.cuda.runtime")
faulty = need("tests.cuda.faulty")


@pytest.mark.parametrize("dtype", selfcheck.DTYPES)
@pytest.mark.parametrize("case", selfcheck.all_cases(), ids=lambda case: case.name)
def test_kernels_compile_cleanly(case, dtype):
    assert ptx.compile_check(case, dtype) == []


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
