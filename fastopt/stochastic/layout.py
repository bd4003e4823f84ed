"""The parameters' structure, dtype, device and kind of array."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastopt._backend import backend_for
from fastopt._intake import Call, Packing
from fastopt._workers import check_workers
from fastopt_kernels.arrays import Array, device_module, namespace
from fastopt_kernels.interface import Backend


class Layout:
    """Converts between the caller's arrays or trees and the flat NumPy or CuPy vectors used inside.

    Attributes:
        is_tree: Whether the parameters are a dict, list or tuple of arrays, and not one array.
        shape: That of one array of parameters, and so of a gradient. For a tree, a vector's.
        size: The length of a flat vector.
        dtype: float32 or float64.
        device: The CUDA device's index, or None for the host.
        leaves: The names of a tree's leaves. One array has none.
        edges: Where each leaf, or the one array, begins in a vector, and then `size`.
        is_numpy: Whether the parameters are one NumPy array, and so need no conversion.
    """

    def __init__(self, name: str, model: Any) -> None:
        self._name, self._packing = name, Packing(name, model)
        packing = self._packing
        self.is_tree = packing.tree.root is not None
        self.size, self.dtype, self.device = packing.size, packing.dtype, packing.device
        self.shape: tuple[int, ...] = (self.size,) if self.is_tree else packing.shapes[0]
        self.leaves = tuple(packing.tree.names) if self.is_tree else ()
        self.edges = (*(place.start for place in packing.slices), self.size)
        on_host = self.device is None and not packing.call().is_led_by_tensor
        self.is_numpy = on_host and not self.is_tree

    def __setstate__(self, state: dict[str, Any]) -> None:
        # NumPy's one shared instance, for quick comparisons.
        vars(self).update(state, dtype=np.dtype(state["dtype"].name))

    @classmethod
    def of(cls, name: str, value: Any) -> tuple[Layout, Array]:
        """A point's layout, and a flat copy of it."""
        layout = cls(name, value)
        if layout.size == 0:
            found = "is empty" if layout.is_tree else f"has shape {layout.shape}"
            raise ValueError(f"{name} {found}; it must have at least one element")
        return layout, layout.point(name, value)

    @property
    def xp(self) -> Any:
        """NumPy or CuPy."""
        return np if self.device is None else device_module()

    @property
    def backend(self) -> Backend:
        """The back end for flat vectors, and for rows of them."""
        return backend_for(on_device=self.device is not None)

    @property
    def saved_leaves(self) -> list[str] | None:
        """Each leaf's name and shape, for a checkpoint."""
        pairs = zip(self.leaves, self._packing.shapes, strict=False)
        return [f"{name} {shape}" for name, shape in pairs] or None

    def usable_workers(self, workers: Any) -> Any:
        """A count of workers or a Dask client. Only host arrays can be sent to them."""
        checked = check_workers(workers)
        if workers != 1 and self.device is not None:
            where = f"{self._name} is on cuda:{self.device}"
            raise ValueError(f"workers is {workers}, but {where}; it must be 1")
        return checked

    def entered(self) -> Call:
        """A context in which the parameters' device and stream are the current ones."""
        return self._packing.call()

    def export(self, flat: Array) -> Any:
        """A copy of a flat vector, or of rows of them, in the caller's structure and kind."""
        return self.hand_over(flat.copy())

    def hand_over(self, flat: Array) -> Any:
        """`export` without the copy, for an array that is not kept."""
        if self.is_numpy:
            return flat.reshape(flat.shape[:-1] + self.shape)
        return self._packing.unpack(flat)

    def point(self, name: str, value: Any) -> Array:
        """A flat copy of something like the parameters, which must be finite."""
        with self.entered():
            x = self._packing.pack(name, value)
            if not self.xp.isfinite(x).all():
                raise ValueError(f"{name} holds NaN or infinity; it must be finite")
        return x

    def fill(self, out: Array, name: str, value: Any) -> None:
        """Check something like the parameters, or rows of such, and copy it to flat `out`."""
        # The usual case skips the intake, which costs more than a cheap gradient does.
        usual = self.is_numpy and type(value) is np.ndarray and value.dtype == out.dtype
        if usual and value.shape == out.shape[:-1] + self.shape:
            out[...] = value.reshape(out.shape)
        else:
            self._packing.pack(name, value, len(out) if out.ndim > 1 else None, out)

    def describe(self, index: int) -> str:
        """Where an element of a flat vector lies in the parameters."""
        if not self.is_tree:
            return str(index)
        leaf = int(np.searchsorted(self.edges, index, side="right")) - 1
        return f"{index - self.edges[leaf]} of {self.leaves[leaf]!r}"


def stacked(arrays: list[Array]) -> Array:
    """A new array with these, which are alike, along its first axis."""
    xp = namespace(arrays[0])
    # For many short vectors this is several times as fast as `stack`.
    return xp.concatenate(arrays).reshape((len(arrays), *arrays[0].shape))
