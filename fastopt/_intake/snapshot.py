"""A quick test that arrays which were checked earlier have not changed since."""

from __future__ import annotations

import ctypes
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastopt._intake.device_memory import has_only_cuda_interface
from fastopt._intake.tensor_layouts import TensorLayouts
from fastopt._intake.views import is_tensor
from fastopt_kernels.arrays import DATA_OFFSET, NUMPY_STRUCT_IS_KNOWN, is_device_array


class _ArrayFields(ctypes.Structure):
    """The start of NumPy's `PyArrayObject`, after the object's header. It is part of the ABI."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("nd", ctypes.c_int),
        ("shape_and_strides", ctypes.c_void_p),  # NumPy keeps the two in one block.
        ("strides", ctypes.c_void_p),
        ("base", ctypes.c_void_p),
        ("descr", ctypes.c_void_p),
        ("flags", ctypes.c_int),
    )


class Snapshot:
    """Where and how some arrays lie in memory, and whether they may be written.

    Between two calls, a caller can resize an array, lock it, reinterpret it or free its storage.

    Args:
        arrays: The caller's arrays.
        slots: PyTorch tensors kept beside those. The size of their storage is not watched.
    """

    def __init__(self, arrays: Sequence[Any], slots: Sequence[Any] = ()) -> None:
        self._arrays = [*arrays, *slots]  # Which also keeps the structs below alive.
        self._seen: list[tuple[Callable[[], object], object]] = []
        on_host = [array for array in arrays if isinstance(array, np.ndarray)]
        if not NUMPY_STRUCT_IS_KNOWN:  # The interface includes the address and the writability.
            self._watch_each(operator.attrgetter("__array_interface__"), on_host)
        elif on_host:
            # Comparing bytes is ten times quicker than asking each array for its attributes.
            structs = [_ArrayFields.from_address(id(array) + DATA_OFFSET) for array in on_host]
            axes = [
                (ctypes.c_ssize_t * (2 * fields.nd)).from_address(fields.shape_and_strides)
                for fields in structs
                if fields.nd
            ]
            # The structs go first: while they are unchanged, so are the addresses of the axes.
            for buffers in (structs, axes):
                self._watch(partial(b"".join, [memoryview(buffer) for buffer in buffers]))
        if on_device := list(filter(is_device_array, arrays)):
            # CuPy lets nothing else be set. The strides change only with the shape.
            self._watch(lambda: [array.shape for array in on_device])
        if foreign := list(filter(has_only_cuda_interface, arrays)):
            self._watch(lambda: [dict(array.__cuda_array_interface__) for array in foreign])
        if tensors := list(filter(is_tensor, arrays)):
            torch = sys.modules["torch"]
            watched, layouts = [*tensors, *slots], TensorLayouts()
            self._watch(lambda: layouts.of(watched, list(map(torch.Tensor.data_ptr, watched))))
            self._watch_each(torch.UntypedStorage.nbytes, [t.untyped_storage() for t in tensors])

    def holds(self, arrays: Sequence[Any]) -> bool:
        """Whether these are the same objects, any slots last, in the same state."""
        return (
            len(arrays) == len(self._arrays)
            and all(map(operator.is_, arrays, self._arrays))
            and all(look() == seen for look, seen in self._seen)
        )

    def _watch(self, look: Callable[[], object]) -> None:
        self._seen.append((look, look()))

    def _watch_each(self, get: Callable[[Any], object], values: Iterable[Any]) -> None:
        self._watch(lambda: list(map(get, values)))
