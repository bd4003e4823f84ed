"""What every back end needs to know about an array: its module, its address and its layout."""

import ctypes
import importlib
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy or a CuPy array. The two share no typed base."""

LARGEST = {np.dtype(name): float(np.finfo(name).max) for name in ("float32", "float64")}

DEVICE_MODULE = "cupy"
"""The one seam to CuPy: tests name a stand-in here, to run device code without a card."""

# NumPy's C struct keeps the data pointer straight after the object header, as part of its ABI.
DATA_OFFSET = object.__basicsize__
_word_at = ctypes.c_size_t.from_address
_probe = np.empty(2)[1:]
NUMPY_STRUCT_IS_KNOWN = _word_at(id(_probe) + DATA_OFFSET).value == _probe.ctypes.data
"""If not, addresses come from NumPy's slower public interface, and `generic` replaces `cpu`."""


def device_module() -> Any:
    """CuPy, imported on first use."""
    return sys.modules.get(DEVICE_MODULE) or importlib.import_module(DEVICE_MODULE)


def is_device_array(value: object) -> bool:
    """Whether this is a CuPy array. Asking never imports CuPy."""
    module = sys.modules.get(DEVICE_MODULE)
    return module is not None and isinstance(value, module.ndarray)


def namespace(array: Array) -> Any:
    """The module whose functions apply to this array."""
    return np if isinstance(array, (np.ndarray, np.generic)) else device_module()


def to_host(array: Array) -> Any:
    """The array itself if it is on the host. Otherwise a copy, which waits for the device."""
    return array.get() if is_device_array(array) else array


def address(array: Array) -> int:
    """Where the first element lies."""
    if isinstance(array, np.ndarray):
        # `array.ctypes.data` costs more than stepping a small tensor does.
        if NUMPY_STRUCT_IS_KNOWN:
            return _word_at(id(array) + DATA_OFFSET).value
        return array.ctypes.data
    pointer: int = array.data.ptr
    return pointer


def addresses_of(host_arrays: Iterable[Array]) -> list[int]:
    """`address` for each of some NumPy arrays, without a call apiece."""
    if not NUMPY_STRUCT_IS_KNOWN:
        return list(map(address, host_arrays))
    return [_word_at(id(array) + DATA_OFFSET).value for array in host_arrays]


def is_dense(array: Array) -> bool:
    """Whether the elements fill one stretch of memory forwards, in any order of axes."""
    if array.flags.c_contiguous:
        return True
    expected = array.itemsize
    for stride, length in sorted(zip(array.strides, array.shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True


def same_layout(first: Array, second: Array) -> bool:
    """Whether two arrays of one shape place their elements alike."""
    if first.strides == second.strides and first.itemsize == second.itemsize:
        return True
    return first.size == 0 or all(
        length == 1 or one * second.itemsize == other * first.itemsize
        for length, one, other in zip(first.shape, first.strides, second.strides, strict=True)
    )


ieee_silently = np.errstate(all="ignore")
"""Decorates a `generic` function, so that it passes NaN and overflow as quietly as a kernel."""
