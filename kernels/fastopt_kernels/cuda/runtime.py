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
float64, so narrow it first, or a tuple of them with `narrowed`. A scratch array may be dropped once
its launch is queued, since CuPy's pool gives its memory only to later work on the same stream.

For shared memory and barriers, import `cuda` from here. Warp shuffles and float atomics are not
used: the emulator lacks the first, and the second are not reproducible.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from fastopt_kernels.arrays import device_module
from fastopt_kernels.cuda.parameters import Slots, flatten, layout_of, numba_type
from fastopt_kernels.cuda.parameters import narrowed as narrowed
from fastopt_kernels.cuda.toolchain import cuda as cuda
from fastopt_kernels.cuda.toolchain import driver, jit_kernel, load

Function = TypeVar("Function", bound=Callable[..., Any])

BLOCK = 256
WARP = 32
RESIDENT_BLOCKS = 4
"""Of a streaming kernel, on each multiprocessor. That leaves a thread 64 registers."""

_ITEMS_PER_THREAD = 4
_MOST_BLOCKS = 1 << 20
_SUCCESS = driver.CUresult.CUDA_SUCCESS
_idle_slots: list[Slots] = []


class _Loaded(NamedTuple):
    """A kernel on one device, for one set of argument types."""

    handle: Any
    layout: struct.Struct


class Kernel:
    """A function to `launch`. It is compiled on first use, for each set of argument types.

    Numba only compiles and loads it. Its dispatcher would take twenty times as long to launch it.
    """

    def __init__(self, function: Callable[..., None], *, widens: bool) -> None:
        family = function.__module__.rpartition(".")[2]
        self.name = f"{family}.{function.__name__.lstrip('_')}"
        self.widens = widens
        self.is_streaming = False
        self._function = function
        self.loaded: dict[tuple[object, ...], _Loaded] = {}
        KERNELS.append(self)

    @cached_property
    def dispatcher(self) -> Any:
        return jit_kernel(self._function, (BLOCK, RESIDENT_BLOCKS) if self.is_streaming else None)

    def queue(self, blocks: int, arguments: Sequence[object]) -> None:
        cupy = device_module()
        runtime = cupy.cuda.runtime
        runtime.setDevice(device := runtime.getDevice())  # A new thread has no current context.
        kinds: list[object] = [device]
        values: list[object] = []
        flatten(arguments, cupy.ndarray, kinds, values)
        if (loaded := self.loaded.get(key := tuple(kinds))) is None:
            signature = tuple(map(numba_type, arguments))
            loaded = _Loaded(load(self.dispatcher, signature), layout_of(signature))
            self.loaded[key] = loaded
        stream = cupy.cuda.get_current_stream(device).ptr
        try:
            slots = _idle_slots.pop()  # Atomic, so no thread or signal handler shares them.
        except IndexError:
            slots = Slots()
        loaded.layout.pack_into(slots.memory, 0, *values)
        (status,) = driver.cuLaunchKernel(
            loaded.handle, blocks, 1, 1, BLOCK, 1, 1, 0, stream, slots.address, 0
        )
        _idle_slots.append(slots)  # The driver has copied them.
        if status != _SUCCESS:
            raise RuntimeError(f"the CUDA kernel {self.name} could not be launched: {status.name}")


KERNELS: list[Kernel] = []
"""Every kernel declared so far, so that the checks can prove that they miss none."""


def kernel(function: Callable[..., None]) -> Kernel:
    """A kernel whose arithmetic is in its arrays' dtype. The compile check holds it to that."""
    return Kernel(function, widens=False)


def float64_kernel(function: Callable[..., None]) -> Kernel:
    """A kernel that works in float64 even on float32 arrays, as reductions do."""
    return Kernel(function, widens=True)


def streaming(declared: Kernel) -> Kernel:
    """Marks a kernel whose speed is that of the memory bus. It goes above either decorator.

    The compiler then keeps to the registers that `RESIDENT_BLOCKS` leave. The compile check holds
    the kernel to no spills, and to a loop that loads 16 bytes or more at once: see `batches.py`.
    """
    declared.is_streaming = True
    return declared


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


@device_function
def partner(i: int, size: int) -> int:
    """The item after i in a grid-stride loop, or i again if there is none.

    A loop that takes both in one turn has twice the loads in flight before its first store.
    """
    return i + grid_size() if i + grid_size() < size else i


def blocks_for(size: int, per_block: int = BLOCK * _ITEMS_PER_THREAD) -> int:
    """The blocks for a grid-stride loop over `size` items. There is always at least one."""
    return max(1, min(-(-size // per_block), _MOST_BLOCKS))


def launch(function: Kernel, blocks: int, *arguments: object) -> None:
    """Queue a kernel on CuPy's current stream. With no blocks, do nothing."""
    if blocks:
        function.queue(blocks, arguments)
