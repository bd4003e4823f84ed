"""Runs CUDA kernels on the CPU, in place of the driver.

A launch goes through the real typing, lowering and argument packing. Only the driver is replaced:
the kernel's IR is compiled for the host, and its threads run one at a time in a chosen order. This
shows wrong arithmetic, missing or divergent barriers and reads of unwritten memory. As on a card,
multiplications fuse with additions, if the CPU can do that. It checks no bounds, and leaves NVVM to
the compile check. It patches private names of numba-cuda.
"""

import functools
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from fastopt_kernels import arrays
from tests.support import strict_cupy
from tests.support.emulator.program import DivergentBarrier, Program
from tests.support.strict_cupy.activity import activity

__all__ = ["DivergentBarrier", "Launch", "emulated", "on_strict_arrays"]

_CARD = SimpleNamespace(compute_capability=(9, 0), id=0)
_libraries = {}  # By the handle that each was given
_program = functools.cache(lambda library: Program(library.llvm_strs, library._entry_name))


class Launch(NamedTuple):
    library: object  # numba-cuda's code library, for one kernel and one set of argument types
    blocks: int
    stream: int


@contextmanager
def on_strict_arrays():
    """Make the stand-in the package's CuPy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrays, "DEVICE_MODULE", strict_cupy.__name__)
        yield patch


@contextmanager
def emulated(*, backwards=False):
    """Run kernels on the stand-in's arrays. Launches are added to `activity.launches`."""
    from fastopt_kernels.cuda import runtime  # `on_strict_arrays` works without numba-cuda.

    library = runtime.cuda.codegen.CUDACodeLibrary
    context = SimpleNamespace(device=_CARD)
    launch = functools.partial(_launch, runtime.driver.CUresult.CUDA_SUCCESS, backwards)
    with on_strict_arrays() as patch:
        patch.setattr(runtime.cuda.cudadrv.devices, "get_context", lambda *_: context)
        patch.setattr(runtime.cuda.dispatcher, "get_current_device", lambda: _CARD)
        patch.setattr(runtime.cuda.codegen.JITCUDACodegen, "magic_tuple", lambda _: ("emulated",))
        patch.setattr(library, "get_asm_str", lambda *_, **__: "")
        patch.setattr(library, "get_cufunc", _unloaded_function)
        patch.setattr(runtime.driver, "cuLaunchKernel", launch)
        _forget_handles(runtime)
        try:
            yield
        finally:
            _forget_handles(runtime)


def _forget_handles(runtime):
    """A real card's must not be mixed with ours."""
    for kernel in runtime.KERNELS:
        kernel.loaded.clear()


def _unloaded_function(library):
    _libraries[id(library)] = library
    return SimpleNamespace(handle=id(library), module=SimpleNamespace(initialized=True))


def _launch(success, backwards, handle, blocks, *configuration):
    """`cuLaunchKernel`."""
    grid_y, grid_z, threads, block_y, block_z, shared, stream, parameters, extra = configuration
    assert grid_y == grid_z == block_y == block_z == 1, "the emulator runs only 1-D launches"
    assert shared == extra == 0, "the emulator has no dynamic shared memory or launch options"
    assert 0 < blocks < 2**31 and 0 < threads <= 1024, "a card would refuse this launch"
    library = _libraries[int(handle)]
    activity.launches.append(Launch(library, blocks, stream))
    _program(library).run(parameters, blocks, threads, backwards)
    return (success,)
