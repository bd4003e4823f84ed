"""The same values in awkward memory layouts, on any back end."""

import numpy as np
from hypothesis import strategies as st

LAYOUTS = ("C", "Fortran", "strided", "reversed", "permuted")
SENTINEL = -77.0

shapes = st.lists(st.integers(0, 7), max_size=3).map(tuple)
dtypes = st.sampled_from(["float32", "float64"])
layouts = st.sampled_from(LAYOUTS)
seeds = st.integers(0, 2**16)


def laid_out(backend, values, layout):
    """A view that holds `values`, and the buffer around it, which is otherwise all SENTINEL."""
    values = np.asarray(values)
    axes = list(range(values.ndim))
    order = {"Fortran": axes[::-1], "permuted": axes[1:] + axes[:1]}.get(layout, axes)
    stride = {"strided": 2, "reversed": -1}.get(layout, 1)
    buffer = backend.array(np.full(abs(stride) * values.size + 2, SENTINEL, values.dtype))
    view = buffer[1:-1][::stride].reshape([values.shape[axis] for axis in order])
    view = view.transpose(np.argsort(order).tolist())
    view[...] = backend.array(values)
    return view, buffer


def untouched_around(backend, view, buffer):
    return int((backend.host(buffer) == SENTINEL).sum()) == buffer.size - view.size


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__
