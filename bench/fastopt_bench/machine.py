"""The machine that a run is made on: its threads, its card and its description."""

import datetime
import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

from fastopt_bench.results import Conditions

_THREAD_VARIABLES = (
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
)
_LIBRARIES = ("numpy", "numba", "numba_cuda", "scipy", "pathos", "dask")
_RIVALS = ("torch", "jax", "optax", "pyproximal", "copt")


def level_the_field(threads: int) -> None:
    """Give every library the same threads and memory. Only NumPy may have been imported."""
    settle_allocator()
    # NumPy asks for huge pages by default and PyTorch does not, which would slow its large steps.
    os.environ["THP_MEM_ALLOC_ENABLE"] = "1"
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(threads)))
    if "numpy" in sys.modules:  # `fastopt bench` has imported fastopt, and BLAS with it.
        from threadpoolctl import threadpool_limits

        threadpool_limits(threads)
    if sys.platform == "linux":
        # XLA reads none of those variables, but sizes its pool by the cores that it may use.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])


def settle_allocator() -> None:
    """Put glibc's malloc in the state that a long run reaches, so that no case depends on the last.

    It keeps freed memory in proportion to the largest block, up to 32 MiB, that it has freed.
    Until then, a contender that makes temporaries spends much of its time on page faults.
    """
    bytes(2**25 - 2**16)


def why_no_card() -> str | None:
    """What stops the fused CUDA kernels from being timed, if anything does."""
    from fastopt_kernels import cuda
    from fastopt_kernels.arrays import device_module

    try:
        if not device_module().cuda.runtime.getDeviceCount():
            return "CuPy finds no card"
    except ImportError:
        return "CuPy is not installed"
    except RuntimeError as error:
        return f"CuPy finds no card ({str(error).splitlines()[0]})"
    return cuda.unavailable_reason()


def describe(command: str, device: str, threads: int) -> Conditions:
    """The conditions of a run that has just been made: only the packages that it loaded count."""
    import fastopt

    hardware = {
        "processor": _system_field("/proc/cpuinfo", "model name") or platform.machine(),
        "cores": str(os.cpu_count()),
        "threads": str(threads),
        "system": f"{platform.system()} {platform.machine()}",
    }
    if kilobytes := _system_field("/proc/meminfo", "MemTotal").removesuffix(" kB"):
        hardware["memory"] = f"{int(kilobytes) / 2**20:.0f} GiB"
    if cache := _last_level_cache():
        hardware["last-level cache"] = cache
    if "fastopt_kernels.cpu.runtime" in sys.modules:
        hardware |= _numba_target()
    versions = {"python": platform.python_version(), "fastopt": fastopt.__version__}
    for module in (*_LIBRARIES, *_RIVALS):
        if module in sys.modules:
            versions[module.replace("_", "-")] = metadata.version(module)
    if device == "cuda":
        from fastopt_kernels.arrays import device_module

        cupy = device_module()
        hardware["card"] = cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
        versions["cupy"] = cupy.__version__
    return Conditions(command, datetime.date.today().isoformat(), hardware, versions)


def _numba_target() -> dict[str, str]:
    from llvmlite.binding import get_host_cpu_name

    from fastopt_kernels.cpu.threads import most_threads

    return {"architecture": get_host_cpu_name(), "kernel threads": str(most_threads())}


def _last_level_cache() -> str | None:
    sizes = sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size"))
    kilobytes = sizes[-1].read_text().strip().removesuffix("K") if sizes else ""
    return f"{int(kilobytes) / 1024:g} MiB" if kilobytes.isdigit() else None


def _system_field(path: str, name: str) -> str:
    """A line's value in one of Linux's descriptions of the machine; elsewhere, nothing."""
    text = Path(path).read_text() if Path(path).exists() else ""
    match = re.search(rf"^{name}\s*:\s*(.+)$", text, re.MULTILINE)
    return match[1] if match else ""
