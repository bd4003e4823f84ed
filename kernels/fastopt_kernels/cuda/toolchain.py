"""Numba-CUDA, mended where it needs to be. The one module that imports `numba.cuda`.

Importing this raises an `ImportError` that gives the reason, if kernels cannot be compiled.
"""

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt_kernels.disk_cache import cached_on_disk


def _import_numba_cuda() -> Any:
    # NumPy 2.5 dropped this alias, without which numba-cuda 0.30 imports but compiles nothing.
    vars(np).setdefault("row_stack", lambda arrays: np.vstack(arrays))
    try:
        from numba import cuda
    except Exception as error:  # A broken CUDA installation raises all sorts.
        raise ImportError(f"numba-cuda cannot be imported ({error})") from error
    # Numba ships an obsolete `numba.cuda` of its own, which numba-cuda replaces.
    if getattr(cuda, "implementation", None) != "NVIDIA":
        raise ImportError("numba-cuda is not installed")
    if cuda.core.config.ENABLE_CUDASIM:
        raise ImportError("numba-cuda only simulates, since NUMBA_ENABLE_CUDASIM is set")
    _load_compilers(cuda.cudadrv)
    return cuda


def _load_compilers(libraries: Any) -> None:
    """Without NVVM or NVRTC, numba-cuda still imports, and only fails at the first launch."""
    try:
        libraries.nvvm.NVVM().get_version()
        libraries.runtime.get_version()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise ImportError(f"numba-cuda cannot load its compiler ({cause})") from error


cuda: Any = _import_numba_cuda()
driver: Any = importlib.import_module("cuda.bindings.driver")  # numba-cuda requires it.


def jit_kernel(function: Callable[..., None], launch_bounds: tuple[int, int] | None) -> Any:
    """`cuda.jit`, with a disk cache that notices edits to the functions that a kernel calls."""
    # With nothing to link in, link-time optimisation would only run NVVM a second time.
    return cached_on_disk(cuda.jit(lto=False, launch_bounds=launch_bounds), function)


def load(dispatcher: Any, signature: tuple[Any, ...]) -> Any:
    """The driver's handle for a kernel on the current device. The dispatcher keeps it loaded."""
    function = dispatcher.compile(signature).library.get_cufunc()
    return driver.CUfunction(int(function.handle))  # The driver launches a CUkernel as one.


def _link_each_function_once() -> None:
    """A device function that a kernel reaches by two routes is handed to NVVM twice.

    If it holds shared memory, as the block reductions do, NVVM then refuses the duplicate symbol.
    """
    library = cuda.codegen.CUDACodeLibrary
    with_repeats = library.modules.fget
    library.modules = property(lambda self: list(dict.fromkeys(with_repeats(self))))


_link_each_function_once()
