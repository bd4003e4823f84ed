"""Arrays as the studies hold them: on the host, in float64."""

from __future__ import annotations

import pickle
from typing import Any, TypeVar, cast

import numpy as np

from fastopt._intake import Call
from fastopt_kernels.arrays import Array, to_host

Tree = TypeVar("Tree")


def host_copy(name: str, value: Any, shape: tuple[int, ...] | None = None) -> Array:
    """A checked float64 NumPy copy of a list, or of an array from any library and device."""
    if type(value) is np.ndarray and value.dtype == np.float64 and shape in (None, value.shape):
        return value.copy()
    with Call(**{name: value}) as call:
        return np.array(to_host(call.read(name, value, dtype=np.float64, shape=shape)))


def deep_copy(tree: Tree) -> Tree:
    """`copy.deepcopy`, which takes several times as long over many small arrays."""
    return cast(Tree, pickle.loads(pickle.dumps(tree, pickle.HIGHEST_PROTOCOL)))
