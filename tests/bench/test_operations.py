"""Every operation runs at its tiny size, gives what its targets name, and gets the right answer."""

import os
import sys
from contextlib import nullcontext
from unittest.mock import Mock

import pytest

from fastopt_bench.operations import studies
from fastopt_bench.overrides import Overrides
from fastopt_bench.registry import Case, Contest, discover
from fastopt_bench.runner import Plan, run_case
from tests.bench import card
from tests.support.backends import only

# Loose enough for any float32 rival, and far too tight for one that computes something else.
LARGEST_ERROR = 1e-4
LARGEST_16_BIT_ERROR = 2**-6  # Two of bfloat16's gaps, since PyTorch rounds more than once.


def tiny_cases(device):
    """One case for each distinct tiny setting, with the targets of all that shrink to it."""
    parameters = []
    for operation in discover().values():
        alike = {}
        for case in operation.cases:
            if case.device == device:
                alike.setdefault((case.name(tiny=True), case.once), []).append(case)
        for (name, once), cases in alike.items():
            targets = [target for case in cases for target in case.targets]
            merged = Case(*targets, once=once, **cases[0].parameters)
            parameters.append(pytest.param(operation, merged, id=f"{operation.name} {name}"))
    return parameters


def checked_run(operation, case):
    result = run_case(operation, case, Plan(tiny=True))
    assert not result.failures, "\n".join(result.failures.values())
    assert operation.caption
    errors = {name: figures.get("error", 0) for name, figures in result.figures.items()}
    rounds = "float16" in f"{operation.name} {case.name()}"
    largest = LARGEST_16_BIT_ERROR if rounds else LARGEST_ERROR
    assert all(error < largest for error in errors.values()), errors
    if "fastopt" in result.skipped and os.environ.get("CI") != "true":
        pytest.skip(result.skipped["fastopt"])
    assert "fastopt" in result.figures
    return result


@pytest.mark.parametrize(("operation", "case"), tiny_cases("cpu"))
def test_on_the_host(operation, case, monkeypatch):
    # `study_command` would compile its kernels again in an empty cache.
    usual_cache = nullcontext(os.environ.get("NUMBA_CACHE_DIR", ""))
    monkeypatch.setattr(studies, "tempfile", Mock(TemporaryDirectory=lambda: usual_cache))
    result = checked_run(operation, case)
    if os.environ.get("CI") == "true":
        assert not result.skipped


def test_a_contest_is_built_without_the_packages_whose_absence_would_skip_it(monkeypatch):
    optional = ("torch", "jax", "optax", "sklearn", "ml_dtypes", "mlxtend", "distributed")
    for name in {*optional, *(name for name in sys.modules if name.split(".")[0] in optional)}:
        monkeypatch.setitem(sys.modules, name, None)
    for operation in discover().values():
        for case in operation.cases:
            if case.device == "cpu":
                assert isinstance(operation.build(**case.arguments(tiny=True)), Contest)


# Every rule's step function has the same contest as Adam's.
SIXTEEN_BIT = ["adam_moments", "adam_step", "global_norm", "clipped_adamw", "adamw_many"]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "bfloat16") for name in SIXTEEN_BIT),
        ("adam_step", "float16"),
        ("adam_step", "float64"),
        ("yellowfin", "float64"),
        ("gradient_stats", "float32"),
    ],
)
def test_an_operation_takes_another_dtype(name, dtype):
    operation = discover()[name]
    (case,) = Overrides.parse([f"dtype={dtype}"]).cases(operation, operation.cases[:1])
    checked_run(operation, case)


@only("cuda-forwards", "cuda-card")
@pytest.mark.parametrize(("operation", "case"), tiny_cases("cuda"))
def test_on_cuda(backend, monkeypatch, operation, case):
    if backend.variant != "cuda-card":
        card.equip(backend.xp, monkeypatch)
    checked_run(operation, case)
