"""Life without numba-cuda, and `fastopt info`."""

import importlib
import sys
import warnings
from types import SimpleNamespace

import numba
import numpy as np
import pytest

import fastopt
from fastopt import _backend
from fastopt.cli import main
from fastopt_kernels import arrays, cuda, selfcheck
from fastopt_kernels.interface.norms import NORMS
from fastopt_kernels.selfcheck.comparison import disagreement
from tests.support import strict_cupy
from tests.support.backends import only, why_no_card
from tests.support.emulator import on_strict_arrays
from tests.support.optional import need
from tests.support.strict_cupy.activity import counting

REASONS = ("is not installed", "cannot be imported", "cannot load its compiler", "only simulates")


def no_such_library():
    raise RuntimeError("libnvvm.so was not found")


@pytest.fixture(params=[f"numba-cuda {reason}" for reason in REASONS])
def reason(request, monkeypatch):
    """What is found is Numba's built-in CUDA target, none, one without NVVM, or the simulator."""
    if "simulates" in request.param:
        settings = need("fastopt_kernels.cuda.toolchain").cuda.core.config
        monkeypatch.setattr(settings, "ENABLE_CUDASIM", True)
    if "compiler" in request.param:
        nvvm = need("fastopt_kernels.cuda.toolchain").cuda.cudadrv.nvvm
        monkeypatch.setattr(nvvm, "NVVM", no_such_library)
    for name in ("runtime", "toolchain"):
        monkeypatch.delitem(sys.modules, f"{cuda.__name__}.{name}", raising=False)
    if "not installed" in request.param:
        built_in = SimpleNamespace(implementation="Built-in")
        monkeypatch.setattr(numba, "cuda", built_in, raising=False)
    elif "imported" in request.param:
        monkeypatch.delattr(numba, "cuda", raising=False)
        monkeypatch.setitem(sys.modules, "numba.cuda", None)
    for cached in (cuda.unavailable_reason, _backend._warn_once):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    with on_strict_arrays():
        yield request.param


@pytest.fixture
def one_family(monkeypatch):
    """The other tests run every case, so one family is enough to test the command."""
    monkeypatch.setattr(selfcheck, "families", lambda: ["norms"])


def test_without_numba_cuda_calls_use_generic_and_warn_once(reason):
    param, grad = strict_cupy.ones(3), strict_cupy.ones(3)
    with warnings.catch_warnings(record=True, action="always") as caught, counting() as counts:
        fastopt.sgd_step(param, grad, lr=0.25)
        fastopt.sgd_step(param, grad, lr=0.25)
        assert fastopt.global_norm(grad) == pytest.approx(3**0.5)
    assert param.tolist() == [0.5] * 3
    assert counts.launches == 0
    (warning,) = caught
    assert warning.category is RuntimeWarning
    assert reason in str(warning.message)
    assert "cuda13 extra" in str(warning.message)


@pytest.mark.filterwarnings("error")
def test_host_arrays_and_a_chosen_generic_are_not_warned_of(reason):
    assert fastopt.global_norm(np.array([3.0, 4.0])) == 5
    with fastopt.use_backend("generic"):
        assert fastopt.global_norm(strict_cupy.asarray([3.0, 4.0])) == 5


def test_info_says_why_numba_cuda_is_unusable(reason, capsys):
    assert main(["info"]) == 0
    assert f"unavailable: {reason}" in capsys.readouterr().out


def test_info_says_that_cupy_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(arrays, "DEVICE_MODULE", "a_missing_module")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert "unavailable: CuPy cannot be imported" in output
    for fact in (fastopt.__version__, np.__version__, numba.__version__, "threads "):
        assert fact in output


@only("cuda-forwards")
def test_info_says_that_cublas_is_missing(backend, monkeypatch, capsys):
    def matmul(*_):
        raise ImportError("no libcublas.so")

    assert main(["info"]) == 0
    assert "cuBLAS" not in capsys.readouterr().out
    monkeypatch.setattr(backend.xp, "matmul", matmul)
    assert main(["info"]) == 0
    assert "matrix products fail without cuBLAS (no libcublas.so)" in capsys.readouterr().out


def test_without_a_card_only_asking_for_it_fails(one_family, capsys):
    need("cupy")
    if not why_no_card():
        pytest.skip("there is a card")
    assert main(["info", "--check"]) == 0
    output = capsys.readouterr().out
    assert "unavailable: CuPy finds no card" in output
    assert "cpu: all agree" in output
    assert main(["info", "--check", "cuda"]) == 1
    assert "cuda was not checked" in capsys.readouterr().out


def test_a_check_of_no_back_end_is_no_pass(monkeypatch, capsys):
    if not why_no_card():
        pytest.skip("there is a card")
    monkeypatch.setattr("numba.config.DISABLE_JIT", True)
    assert main(["info", "--check"]) == 1
    assert "cpu was not checked" in capsys.readouterr().out


@only("cuda-forwards", "cuda-card")
def test_check_runs_every_available_back_end(backend, one_family, capsys):
    assert main(["info", "--check"]) == 0
    output = capsys.readouterr().out
    assert "cpu: all agree" in output
    assert "cuda: all agree" in output


@only("cuda-forwards")
def test_check_names_each_wrong_or_broken_kernel(backend, one_family, monkeypatch, capsys):
    kernels = NORMS.on("cuda")
    scale = kernels.scale
    monkeypatch.setattr(kernels, "scale", lambda arrays, factor: scale(arrays, factor * 1.0001))
    monkeypatch.setattr(kernels, "measure", lambda *_: 1 / 0)
    assert main(["info", "--check", "cuda"]) == 1
    output = capsys.readouterr().out
    assert "FAILED norms.scale in float32: result 0 holds" in output
    assert "FAILED norms.measure in float64: ZeroDivisionError" in output
    assert "cuda: 8 of 14 cases failed" in output


@pytest.mark.parametrize(
    ("found", "fault"),
    [
        ([np.array([1.0, np.nan]), 2], None),
        ([np.array([1.0, 0.0]), 2], "result 0 holds 0.0 at [1], not nan"),
        ([np.array([1.0, np.nan], "float32"), 2], "result 0 is float32[2], not float64[2]"),
        ([np.array([1.0, np.nan]), 3], "result 1 holds 3 at [], not 2"),
        (None, "it gave 0 results, and generic gave 2"),
    ],
)
def test_results_are_compared_in_full(found, fault):
    def results(kernels, _):
        return [np.array([1.0, np.nan]), 2] if kernels is NORMS.on("generic") else found

    assert (
        disagreement(selfcheck.SelfCheck("norms", "fake", results, ""), "cpu", "float64") == fault
    )


@pytest.mark.parametrize("case", selfcheck.all_cases(), ids=lambda case: case.name)
def test_the_cpu_passes_every_case_too(case):
    assert [disagreement(case, "cpu", dtype) for dtype in selfcheck.DTYPES] == [None, None]


def test_numpys_missing_alias_is_supplied(monkeypatch):
    toolchain = need("fastopt_kernels.cuda.toolchain")
    monkeypatch.delitem(vars(np), "row_stack")
    assert toolchain._import_numba_cuda() is importlib.import_module("numba.cuda")
    assert np.row_stack([[1], [2]]).shape == (2, 1)  # noqa: NPY201
