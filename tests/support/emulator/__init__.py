"""Runs CUDA kernels on the CPU, behind numba-cuda's own dispatcher.

A launch goes through the real typing, lowering and argument packing. Only the driver is replaced:
the kernel's IR is compiled for the host, and its threads run one at a time in a chosen order. This
shows wrong arithmetic, missing or divergent barriers and reads of unwritten memory. As on a card,
multiplications fuse with additions, if the CPU can do that. It checks no bounds, and leaves NVVM to
the compile check. It patches private names of numba-cuda.
"""

import functools
import weakref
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
_programs = weakref.WeakKeyDictionary()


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

    dispatcher, driver = runtime.cuda.dispatcher, runtime.cuda.cudadrv.driver
    library = runtime.cuda.codegen.CUDACodeLibrary
    context = SimpleNamespace(device=_CARD)
    with on_strict_arrays() as patch:
        patch.setattr(runtime.cuda.cudadrv.devices, "get_context", lambda *_: context)
        patch.setattr(runtime.cuda, "external_stream", int)
        patch.setattr(driver, "_to_core_stream", lambda pointer: SimpleNamespace(handle=pointer))
        patch.setattr(dispatcher, "get_current_device", lambda: _CARD)
        patch.setattr(dispatcher, "wrap_arg", _refusing_unfit_arrays(dispatcher.wrap_arg))
        patch.setattr(dispatcher, "LaunchConfig", SimpleNamespace)
        patch.setattr(dispatcher, "launch", functools.partial(_launch, backwards))
        patch.setattr(runtime.cuda.codegen.JITCUDACodegen, "magic_tuple", lambda _: ("emulated",))
        patch.setattr(library, "get_asm_str", lambda *_, **__: "")
        patch.setattr(library, "get_cufunc", _unloaded_function)
        _forget_streams(runtime)
        try:
            yield
        finally:
            _forget_streams(runtime)


def _forget_streams(runtime):
    """Launch configurations hold streams, and a real card's must not be mixed with ours."""
    runtime._configured.cache_clear()
    runtime.cuda.dispatcher.CUDADispatcher.configure.cache_clear()


def _refusing_unfit_arrays(wrap_argument):
    def wrap(array):
        if not isinstance(array, strict_cupy.ndarray):
            raise TypeError("a kernel was given a host array, which would be copied there and back")
        if min(array.strides, default=0) < 0:
            raise OverflowError("CuPy's DLPack gives a negative stride as a huge positive one")
        return wrap_argument(array)

    return wrap


def _unloaded_function(library):
    return SimpleNamespace(kernel=library, module=SimpleNamespace(initialized=True))


def _launch(backwards, stream, configuration, library, *arguments):
    (blocks, *other_blocks), (threads, *other_threads) = configuration.grid, configuration.block
    assert other_blocks == other_threads == [1, 1], "the emulator runs only 1-D launches"
    assert 0 < blocks < 2**31 and 0 < threads <= 1024, "a card would refuse this launch"
    if library not in _programs:
        _programs[library] = Program(library.llvm_strs, library._entry_name)
    activity.launches.append(Launch(library, blocks, stream.handle))
    _programs[library].run(arguments, blocks, threads, backwards)
