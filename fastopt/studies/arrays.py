"""Copies of arrays, and of the objects that hold them."""

from typing import Any

import numpy as np

from fastopt._intake import Call
from fastopt_kernels.arrays import Array, is_device_array, to_host


def host_copy(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
    """A checked float64 NumPy copy of a list, or of an array from any library and device."""
    if type(value) is np.ndarray and value.dtype == np.float64 and shape in (None, value.shape):
        return value.copy()
    with Call(**{name: value}) as call:
        return np.array(to_host(call.read(name, value, dtype=np.float64, shape=shape)))


def deep_copy(tree: Any) -> Any:
    """Copy arrays, and the lists, dicts and objects that hold them, faster than `copy.deepcopy`."""
    if type(tree) is np.ndarray or is_device_array(tree):
        return tree.copy()
    if type(tree) is list:
        return [deep_copy(item) for item in tree]
    if type(tree) is dict:
        return {key: deep_copy(item) for key, item in tree.items()}
    if not hasattr(tree, "__dict__"):
        return tree
    other = object.__new__(type(tree))
    vars(other).update(deep_copy(vars(tree)))
    return other
