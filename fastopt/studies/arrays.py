"""Arrays that the built-in problems and the reports read on the host."""

from typing import Any

import numpy as np

from fastopt._intake import Call
from fastopt_kernels.arrays import Array, to_host


def host_copy(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
    """A checked float64 NumPy copy of a list, or of an array from any library and device."""
    if type(value) is np.ndarray and value.dtype == np.float64 and shape in (None, value.shape):
        return value.copy()
    with Call(**{name: value}) as call:
        return np.array(to_host(call.read(name, value, dtype=np.float64, shape=shape)))
