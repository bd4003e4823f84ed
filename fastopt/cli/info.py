"""`fastopt info`: versions, threads and the state of each back end, and a check of the kernels."""

import argparse
import contextlib
import platform
import time
from importlib import metadata
from typing import Any

from fastopt import __version__
from fastopt_kernels import arrays, cpu, cuda, selfcheck
from fastopt_kernels.interface import Backend
from fastopt_kernels.selfcheck.comparison import disagreement

_PACKAGES = ("numpy", "numba", "scipy", "torch")
_CUDA_PACKAGES = ("numba-cuda", "cupy", "cupy-cuda12x", "cupy-cuda13x")


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "info",
        help="show versions and back ends",
        description="Show versions, threads and the state of each back end.",
    )
    parser.add_argument(
        "--check",
        nargs="*",
        metavar="BACKEND",
        choices=("cpu", "cuda"),
        help="compare every kernel with the generic one, on cpu, cuda or (by default) each that "
        "is available; the first run compiles them",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    _show("fastopt", __version__)
    _show("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES + _CUDA_PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            _show(package, metadata.version(package))
    states: dict[Backend, tuple[bool, str]] = {"cpu": _cpu_state(), "cuda": _cuda_state()}
    print()
    _show("generic", "available")
    for backend, (available, detail) in states.items():
        _show(backend, f"{'available' if available else 'unavailable'}: {detail}")
    if args.check is None:
        return 0
    passed = True
    usable = [name for name, (available, _) in states.items() if available]
    for backend in args.check or usable or list(states):
        if backend in usable:
            passed &= _check(backend)
        else:
            print(f"\n{backend} was not checked, since it is unavailable")
            passed = False
    return 0 if passed else 1


def _show(label: str, value: str) -> None:
    print(f"{label:<14}{value}", flush=True)


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _cpu_state() -> tuple[bool, str]:
    try:
        if not cpu.is_usable():
            return False, "NUMBA_DISABLE_JIT is set, or NumPy's arrays have an unknown layout"
        from fastopt_kernels.cpu.threads import most_threads

        return True, f"threads {most_threads()}"
    except ImportError as error:
        return False, _first_line(error)


def _cuda_state() -> tuple[bool, str]:
    try:
        xp = arrays.device_module()
    except ImportError as error:
        return False, f"CuPy cannot be imported ({_first_line(error)})"
    try:
        card = xp.cuda.runtime.getDeviceProperties(xp.cuda.runtime.getDevice())
    except RuntimeError as error:
        return False, f"CuPy finds no card ({_first_line(error)})"
    if reason := cuda.unavailable_reason():
        return False, f"{reason}, so CuPy arrays use generic"
    detail = f"{card['name'].decode()}, compute capability {card['major']}.{card['minor']}"
    try:
        matrix = xp.asarray([[1.0, 0.0], [0.0, 1.0]])
        xp.matmul(matrix, matrix)
    except (ImportError, RuntimeError) as error:  # CuPy only loads cuBLAS when it is first needed.
        detail += f", but matrix products fail without cuBLAS ({_first_line(error)})"
    return True, detail


def _check(backend: Backend) -> bool:
    print(f"\nChecking {backend} against generic, in {' and '.join(selfcheck.DTYPES)}")
    total = failed = 0
    for family in selfcheck.families():
        started = time.perf_counter()
        runs = [(case, dtype) for case in selfcheck.cases_of(family) for dtype in selfcheck.DTYPES]
        faults = [fault for case, dtype in runs if (fault := _fault(case, backend, dtype))]
        seconds = time.perf_counter() - started
        _show(family, f"{len(runs) - len(faults)} of {len(runs)} agree ({seconds:.1f} s)")
        for fault in faults:
            print(f"  FAILED {fault}")
        total, failed = total + len(runs), failed + len(faults)
    print(f"{backend}: {failed} of {total} cases failed" if failed else f"{backend}: all agree")
    return not failed


def _fault(case: selfcheck.SelfCheck, backend: Backend, dtype: str) -> str | None:
    try:
        fault = disagreement(case, backend, dtype)
    except Exception as error:  # One kernel that will not compile must not hide the others.
        fault = f"{type(error).__name__}: {_first_line(error)}"
    return fault and f"{case.name} in {dtype}: {fault}"
