"""How CUDA kernels are declared and launched.

Every launch is one-dimensional, with `BLOCK` threads to a block, and is queued on CuPy's current
device and stream without waiting for it::

    from fastopt_kernels.cuda.runtime import blocks_for, grid_size, kernel, launch, thread_index

    @kernel
    def _scale(values: Array, factor: float) -> None:
        for i in range(thread_index(), values.size, grid_size()):
            values[i] *= factor

    def scale(values: Array, factor: float) -> None:
        launch(_scale, blocks_for(values.size), values, values.dtype.type(factor))

Arguments are CuPy arrays, scalars, and tuples or named tuples of those. A Python float is a
float64, so narrow it first. For shared memory and barriers, import `cuda` from here. Warp shuffles
and float atomics are not used: the simulator lacks the first, and the second are not reproducible.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike

from fastopt_kernels.arrays import device_module, is_device_array
from fastopt_kernels.cuda.toolchain import cuda as cuda
from fastopt_kernels.cuda.toolchain import jit_kernel, settings

Function = TypeVar("Function", bound=Callable[..., Any])
Numbers = TypeVar("Numbers", bound=tuple[float, ...])

BLOCK = 256
WARP = 32
_ITEMS_PER_THREAD = 4
_MOST_BLOCKS = 1 << 20
_configuring = threading.Lock()


class Kernel:
    """A function to `launch`. It is compiled on first use, for each set of argument types."""

    def __init__(self, function: Callable[..., None], *, widens: bool) -> None:
        family = function.__module__.rpartition(".")[2]
        self.name = f"{family}.{function.__name__.lstrip('_')}"
        self.widens = widens
        self.dispatcher = jit_kernel(function)
        KERNELS.append(self)


KERNELS: list[Kernel] = []
"""Every kernel declared so far, so that the checks can prove that they miss none."""


def kernel(function: Callable[..., None]) -> Kernel:
    """A kernel whose arithmetic is in its arrays' dtype. The compile check holds it to that."""
    return Kernel(function, widens=False)


def float64_kernel(function: Callable[..., None]) -> Kernel:
    """A kernel that works in float64 even on float32 arrays, as reductions do."""
    return Kernel(function, widens=True)


def device_function(function: Function) -> Function:
    """A function that kernels call. It may be a formula that the `cpu` back end compiles too."""
    return cast(Function, cuda.jit(device=True)(function))


@device_function
def thread_index() -> int:
    """This thread's 64-bit position in the grid: where its grid-stride loop starts."""
    return int(np.int64(cuda.blockIdx.x) * BLOCK + cuda.threadIdx.x)


@device_function
def grid_size() -> int:
    """The number of threads in the grid: the stride of a grid-stride loop."""
    return int(np.int64(cuda.gridDim.x) * BLOCK)


def blocks_for(size: int, per_block: int = BLOCK * _ITEMS_PER_THREAD) -> int:
    """The blocks for a grid-stride loop over `size` items. There is always at least one."""
    return max(1, min(-(-size // per_block), _MOST_BLOCKS))


def narrowed(numbers: Numbers, dtype: DTypeLike) -> Numbers:
    """A tuple of Python floats, named or not, with each one cast to `dtype`."""
    with np.errstate(over="ignore"):
        return tuple.__new__(type(numbers), np.array(numbers, dtype))


def launch(function: Kernel, blocks: int, *arguments: object) -> None:
    """Queue a kernel on CuPy's current stream. With no blocks, do nothing."""
    if blocks:
        stream = device_module().cuda.get_current_stream().ptr
        configured = _configured(function, blocks, stream)
        try:
            configured(*arguments)
        except OverflowError:  # Raised while packing the arguments, so nothing was queued.
            configured(*map(_without_reversed_axes, arguments))


def _without_reversed_axes(argument: Any) -> Any:
    """CuPy's DLPack garbles negative strides. Even in C order, a length of 0 or 1 may have one."""
    if not (is_device_array(argument) and argument.flags.c_contiguous):
        return argument
    if argument.size:
        return argument.squeeze().reshape(argument.shape)
    return device_module().empty(argument.shape, argument.dtype)


@functools.lru_cache(maxsize=1024)
def _configured(function: Kernel, blocks: int, stream: int) -> Any:
    # Small grids are meant. Numba would warn of them, and warning filters are not thread-safe.
    with _configuring:
        warns, settings.CUDA_LOW_OCCUPANCY_WARNINGS = settings.CUDA_LOW_OCCUPANCY_WARNINGS, False
        try:
            return function.dispatcher[blocks, BLOCK, stream and cuda.external_stream(stream)]
        finally:
            settings.CUDA_LOW_OCCUPANCY_WARNINGS = warns
