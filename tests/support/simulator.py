"""Runs CUDA kernels as plain Python, where every index is checked.

Each kernel and device function gets a twin, whose globals hold Python in place of all that exists
only in compiled code. Blocks run in turn, with a greenlet for each thread.
"""

import functools
import sys
from contextlib import contextmanager
from types import FunctionType, SimpleNamespace

import numpy as np
from greenlet import getcurrent, greenlet

from fastopt_kernels.cuda.parameters import Narrowed
from fastopt_kernels.cuda.runtime import BLOCK, Kernel
from fastopt_kernels.dtypes import arithmetic_dtype
from fastopt_kernels.generic.rounding import noise_at, store, widened
from tests.support import strict_cupy
from tests.support.emulator import on_strict_arrays

_flat_arrays = {}  # By address
_shared_arrays = {}  # Of the running block, by the place in the code that declares each
_twin_globals = {}  # By module


@contextmanager
def simulated():
    """Launch kernels as Python, on the arrays of the stand-in for CuPy."""
    with on_strict_arrays() as patch:
        patch.setattr(Kernel, "queue", _run_grid)
        patch.setattr(strict_cupy.ndarray, "data", property(_recorded_pointer))
        try:
            yield
        finally:
            _flat_arrays.clear()


class CheckedArray:
    """An array inside a kernel. NumPy refuses indices past the end, and this refuses negatives."""

    def __init__(self, array):
        self._array = array

    def __getattr__(self, name):
        return getattr(self._array, name)

    def __len__(self):
        return len(self._array)

    def __getitem__(self, key):
        item = self._array[self._checked(key)]
        return CheckedArray(item) if isinstance(item, np.ndarray) else item

    def __setitem__(self, key, value):
        self._array[self._checked(key)] = value

    def _checked(self, key):
        for axis, part in enumerate(key if type(key) is tuple else (key,)):
            # Compiled code cuts a slice short, as Python does.
            if type(part) is not slice and part < 0:
                raise IndexError(f"index {part} is out of bounds for axis {axis}")
        return key


def _checked(argument):
    if isinstance(argument, Narrowed):
        return argument.cast()
    if isinstance(argument, tuple):
        return tuple.__new__(type(argument), map(_checked, argument))
    if isinstance(argument, strict_cupy.ndarray):
        return CheckedArray(argument._host)
    # A kernel divides by zero as NumPy does, without an exception.
    return np.float64(argument) if type(argument) is float else argument


def _run_grid(kernel, blocks, arguments):
    body = functools.partial(_twin(kernel.dispatcher.py_func), *_checked(arguments))
    _CUDA.gridDim.x = blocks
    for _CUDA.blockIdx.x in range(blocks):
        _shared_arrays.clear()
        threads = [greenlet(np.errstate(all="ignore")(body)) for _ in range(BLOCK)]
        while not all(thread.dead for thread in threads):
            for _CUDA.threadIdx.x, thread in enumerate(threads):
                thread.switch()  # It runs until its next barrier.


def _twin(function):
    if (names := _twin_globals.get(function.__module__)) is None:
        names = _twin_globals[function.__module__] = dict(function.__globals__)
        for name, value in function.__globals__.items():
            if name in _REPLACEMENTS:
                names[name] = _REPLACEMENTS[name]
            elif isinstance(compiled := getattr(value, "py_func", None), FunctionType):
                names[name] = _twin(compiled)
    return FunctionType(function.__code__, names, None, function.__defaults__, function.__closure__)


def _shared_array(shape, dtype):
    caller = sys._getframe(1)
    if (place := (caller.f_code, caller.f_lasti)) not in _shared_arrays:
        _shared_arrays[place] = CheckedArray(strict_cupy.empty(shape, dtype)._host)
    return _shared_arrays[place]


def _recorded_pointer(array, data=strict_cupy.ndarray.data):
    pointer = data.fget(array)
    _flat_arrays[pointer.ptr] = CheckedArray(array._host.ravel("K"))
    return pointer


def _batch_length(like):
    return 16 // like.itemsize


def _batch_indices(addresses, tags, place, length):
    """Without those past the place's stop. A wide access does not test for that."""
    first, stop, is_wide = place
    if is_wide:
        for address, tag in zip(addresses, tags, strict=True):
            assert not (address + first * tag.itemsize) % (length * tag.itemsize), "misaligned"
    assert first >= 0, "a batch starts before its array"
    last = first + length if is_wide else min(first + BLOCK * length, stop)
    return np.arange(first, last, 1 if is_wide else BLOCK)


def _load_batch(addresses, place, like, tags=None):
    length = _batch_length(like)
    indices = _batch_indices(addresses, tags or [like] * len(addresses), place, length)
    batch = np.zeros((length, len(addresses)), arithmetic_dtype(like.dtype))
    for role, address in enumerate(addresses):
        batch[: len(indices), role] = widened(_flat_arrays[address]._array[indices])
    return tuple(map(tuple, batch))


def _store_batch(addresses, place, batch, like):
    _store_rounded_batch(addresses, place, batch, [like] * len(addresses), None, None)


def _store_rounded_batch(addresses, place, batch, tags, key, noise_indices):
    indices = _batch_indices(addresses, tags, place, len(batch))
    for role, address in enumerate(addresses):
        flat, noise = _flat_arrays[address]._array, None
        if noise_indices and flat.itemsize == 2:
            noise = noise_at(int(key), np.array(noise_indices[: len(indices)]), role)
        values, stored = [element[role] for element in batch[: len(indices)]], flat[indices]
        store(stored, np.array(values, arithmetic_dtype(flat.dtype)), noise)
        flat[indices] = stored


def _flushed(coefficients, values):
    start = coefficients.first_slot
    tiny = np.finfo(values[0].dtype).smallest_normal
    return *values[:start], *(0 if abs(value) < tiny else value for value in values[start:])


_CUDA = SimpleNamespace(
    threadIdx=SimpleNamespace(x=0),
    blockIdx=SimpleNamespace(x=0),
    gridDim=SimpleNamespace(x=0),
    shared=SimpleNamespace(array=_shared_array),
    syncthreads=lambda: getcurrent().parent.switch(),
    fma=lambda a, b, c: a * b + c,
)

_REPLACEMENTS = {
    "cuda": _CUDA,
    "batch_length": _batch_length,
    "load_batch": _load_batch,
    "load_widened_batch": _load_batch,
    "store_batch": _store_batch,
    "store_rounded_batch": _store_rounded_batch,
    "as_tuple": lambda values, like: tuple.__new__(type(like), values[: len(like)]._array),
    "flushed": _flushed,
}
