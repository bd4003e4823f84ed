"""Runs kernels as plain Python under Numba's CUDA simulator, where every index is checked.

The simulator is chosen when Numba is imported, so this needs a process of its own: see
`run_simulated`. Three parts of it are replaced. Its scheduler spins, which makes barriers slow. It
gives `cuda` to a device function's module only for the length of one thread's call, which is a
race. And its arrays wrap negative indices round.
"""

import functools
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from importlib import import_module
from pathlib import Path

import numpy as np

from fastopt_kernels import arrays, selfcheck
from fastopt_kernels.cuda.parameters import Narrowed
from fastopt_kernels.dtypes import arithmetic_dtype
from fastopt_kernels.generic.rounding import noise_at, store, widened
from fastopt_kernels.selfcheck.comparison import disagreement
from tests.support import strict_cupy

_ROOT = Path(__file__).parents[2]
_arrays_by_address = {}


def run_simulated(*modules):
    """What is wrong with each case of these modules, or None, by the case's name."""
    folders = [_ROOT, _ROOT / "kernels", _ROOT / "bench", os.environ.get("PYTHONPATH", "")]
    path = os.pathsep.join(map(str, folders))
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1", "PYTHONPATH": path}
    command = [sys.executable, "-m", __spec__.name, *modules]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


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
        parts = key if isinstance(key, tuple) else (key,)
        for part, length in zip(parts, self._array.shape, strict=False):
            # Compiled code cuts a slice short, as Python does.
            if not isinstance(part, slice) and part < 0:
                raise IndexError(f"index {part} is out of bounds for an axis of size {length}")
        return key


class _Thread(threading.Thread):
    """A CUDA thread. It runs until a barrier, and then hands over to the next in its block."""

    def __init__(self, body, block_index, thread_index, failures):
        super().__init__(daemon=True)
        self.blockIdx, self.threadIdx = block_index, thread_index
        self._body, self._failures = body, failures
        self.turn = threading.Lock()
        self.turn.acquire()
        self.before = self.after = self

    def run(self):
        self.turn.acquire()
        try:
            with np.errstate(all="ignore"):
                self._body()
        except Exception as error:
            self._failures.append(error)
        self.before.after, self.after.before = self.after, self.before
        if self.after is not self:
            self.after.turn.release()

    def syncthreads(self):
        self.after.turn.release()
        self.turn.acquire()


def _run_block(manager, block, *arguments):
    from numba.cuda.simulator.kernelapi import Dim3

    failures, body = [], functools.partial(manager._f, *arguments)
    threads = [
        _Thread(body, Dim3(*block), Dim3(*index), failures)
        for index in np.ndindex(*manager._block_dim)
    ]
    for thread, after in zip(threads, [*threads[1:], threads[0]], strict=True):
        thread.after, after.before = after, thread
        thread.start()
    threads[0].turn.release()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]


def _shared_array(allocator, shape, dtype):
    caller = sys._getframe(1)
    place = caller.f_code, caller.f_lasti
    if place not in allocator._allocations:
        allocator._allocations[place] = CheckedArray(strict_cupy.empty(shape, dtype)._host)
    return allocator._allocations[place]


def _flat_at(address):
    return CheckedArray(_arrays_by_address[address].ravel("K"))


def _recorded_address(array, data=strict_cupy.ndarray.data):
    pointer = data.fget(array)
    _arrays_by_address[pointer.ptr] = array._host
    return pointer


def _batch_length(like):
    return 16 // like.itemsize


def _batch_indices(addresses, tags, place, length):
    """With None for those that are passed over. A wide access passes over none."""
    from fastopt_kernels.cuda.runtime import BLOCK

    first, stop, is_wide = place
    if is_wide:
        for address, tag in zip(addresses, tags, strict=True):
            assert not (address + first * tag.itemsize) % (length * tag.itemsize), "misaligned"
        return range(first, first + length)
    return [i if i < stop else None for i in range(first, first + BLOCK * length, BLOCK)]


def _element_at(address, index):
    """As an array of one element."""
    flat = _flat_at(address)
    flat[index]  # Which checks the index.
    return flat._array[index : index + 1]


def _load_batch(addresses, place, like, tags=None):
    kind = arithmetic_dtype(like.dtype).type
    return tuple(
        tuple(kind(0 if i is None else widened(_element_at(each, i))[0]) for each in addresses)
        for i in _batch_indices(
            addresses, tags or [like] * len(addresses), place, _batch_length(like)
        )
    )


def _store_batch(addresses, place, batch, like):
    _store_rounded_batch(addresses, place, batch, [like] * len(addresses), None, None)


def _store_rounded_batch(addresses, place, batch, tags, key, indices):
    for position, index in enumerate(_batch_indices(addresses, tags, place, len(batch))):
        for role, address in enumerate(() if index is None else addresses):
            target, noise = _element_at(address, index), None
            if indices and target.itemsize == 2:
                noise = noise_at(int(key), np.array([indices[position]]), role)
            store(target, np.array([batch[position][role]], arithmetic_dtype(target.dtype)), noise)


def _store_each(addresses, index, values, like):
    for address, value in zip(addresses, values, strict=True):
        _flat_at(address)[index] = value


def _flushed(coefficients, values):
    start = coefficients.first_slot
    tiny = np.finfo(values[0].dtype).smallest_normal
    return *values[:start], *(0 if abs(value) < tiny else value for value in values[start:])


# Intrinsics exist only in compiled code, so kernels are given these in their place.
_INTRINSICS = {
    "load_each": lambda addresses, i, like: tuple(_flat_at(each)[i] for each in addresses),
    "store_each": _store_each,
    "batch_length": _batch_length,
    "load_batch": _load_batch,
    "load_widened_batch": _load_batch,
    "store_batch": _store_batch,
    "store_rounded_batch": _store_rounded_batch,
    "as_tuple": lambda values, like: tuple.__new__(type(like), values[: len(like)]._array),
    "flushed": _flushed,
}


def _install():
    from fastopt_kernels.cuda import runtime

    simulator = runtime.cuda.simulator

    @contextmanager
    def in_kernel_modules(function, simulated_cuda):
        names = [name for name in sys.modules if name.startswith("fastopt_kernels.cuda.")]
        spaces = [function.__globals__, *(vars(sys.modules[name]) for name in names)]
        saved = [(space, dict(space)) for space in spaces]
        for space in spaces:
            replacements = _INTRINSICS | {"cuda": simulated_cuda}
            space.update({name: new for name, new in replacements.items() if name in space})
        try:
            yield
        finally:
            for space, before in saved:
                space.update(before)

    def swapped(function, simulated_cuda):
        is_launch = threading.current_thread() is threading.main_thread()
        return in_kernel_modules(function, simulated_cuda) if is_launch else nullcontext()

    def queue(kernel, blocks, arguments):
        kernel.dispatcher[blocks, runtime.BLOCK](*_checked(arguments))

    simulator.kernel.swapped_cuda_module = swapped
    simulator.kernel.BlockManager.run = _run_block
    simulator.kernelapi.FakeCUDAShared.array = _shared_array
    runtime.Kernel.queue = queue
    strict_cupy.ndarray.data = property(_recorded_address)
    arrays.DEVICE_MODULE = strict_cupy.__name__


def _checked(value):
    if isinstance(value, Narrowed):
        return value.cast()
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_checked, value))
    if isinstance(value, strict_cupy.ndarray):
        return CheckedArray(value._host)
    # A kernel divides by zero as NumPy does, without an exception.
    return np.float64(value) if type(value) is float else value


def _verdict(case):
    try:
        return disagreement(case, "cuda", "float32")
    except Exception as error:
        return f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    _install()
    cases = [case for module in sys.argv[1:] for case in selfcheck.cases_in(import_module(module))]
    print(json.dumps({case.name: _verdict(case) for case in cases}))
