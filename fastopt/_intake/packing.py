"""A tree's leaves, end to end in one flat vector."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from fastopt._intake.call import FLOATS, Call
from fastopt._intake.trees import Tree, is_one_array
from fastopt_kernels.arrays import Array


class Packing:
    """Converts between trees like one model and flat NumPy or CuPy vectors.

    Attributes:
        tree: Its root is None if the model is one array.
        shapes: Each leaf's.
        slices: Where each leaf lies in a vector.
        size: The length of a vector.
        dtype: That of the float32 or float64 leaves, which must agree. Other leaves take it on.
        device: The CUDA device's index, or None for the host.
    """

    def __init__(self, name: str, model: Any) -> None:
        self.tree = Tree(name, model)
        self.device: int | None
        if type(model) is np.ndarray and model.dtype in FLOATS:  # It needs none of the checks.
            self.shapes, self.slices, self.size = [model.shape], [slice(0, model.size)], model.size
            self.dtype, self.device = model.dtype, None
            self._leader = {name: np.zeros(1, model.dtype)}
            return
        leaves = dict(zip(self.tree.labels(name), self.tree.leaves(name, model), strict=True))
        with Call(**leaves) as call:
            self.shapes = [call.read(*leaf, any_layout=True).shape for leaf in leaves.items()]
            self.dtype, self.device = _shared_dtype(leaves), call.device
            self._leader = {name: call.result(call.xp.zeros(1, self.dtype))}
        ends = list(itertools.accumulate(map(math.prod, self.shapes), initial=0))
        self.slices = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self.size = ends[-1]

    def call(self) -> Call:
        """A call with the model's device, stream and kind of array."""
        return Call(**self._leader)

    def pack(
        self, name: str, value: Any, rows: int | None = None, out: Array | None = None
    ) -> Array:
        """A checked copy of a tree like the model, or of one whose leaves have so many rows."""
        leading = () if rows is None else (rows,)
        leaves = zip(
            self.tree.labels(name), self.tree.leaves(name, value), self.shapes, strict=True
        )
        dtype = self.dtype if out is None else out.dtype
        with self.call() as call:
            arrays = [
                call.read(label, leaf, dtype=dtype, shape=leading + shape)
                for label, leaf, shape in leaves
            ]
            flat = call.xp.empty((*leading, self.size), self.dtype) if out is None else out
            for array, place in zip(arrays, self.slices, strict=True):
                flat[..., place] = array.reshape((*leading, place.stop - place.start))
        return flat

    def unpack(self, flat: Array) -> Any:
        """A tree of the model's kind, whose leaves are views of a vector, or of rows of them."""
        call, leading = self.call(), flat.shape[:-1]
        return self.tree.build(
            call.result(flat[..., place].reshape(leading + shape))
            for place, shape in zip(self.slices, self.shapes, strict=True)
        )


def _shared_dtype(leaves: dict[str, Any]) -> np.dtype[Any]:
    # PyTorch's dtypes print as "torch.float32".
    found = {
        str(getattr(leaf, "dtype", "")).rpartition(".")[2]: label
        for label, leaf in leaves.items()
        if is_one_array(leaf)
    }
    if "float32" in found and "float64" in found:
        raise TypeError(
            f"{found['float32']} is float32, but {found['float64']} is float64; "
            "the leaves must have one dtype"
        )
    return FLOATS["float32" not in found]
