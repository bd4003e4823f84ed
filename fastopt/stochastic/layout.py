"""The parameters' shape, dtype, device and kind of array."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fastopt._backend import backend_for
from fastopt._intake import Call, is_tensor
from fastopt._workers import check_workers
from fastopt_kernels.arrays import Array, device_module, namespace
from fastopt_kernels.interface import Backend


class Layout:
    """Converts between the caller's arrays and the flat NumPy or CuPy vectors used inside.

    Attributes:
        shape: That of the parameters, and so of a gradient.
        size: The length of a flat vector.
        dtype: float32 or float64.
        device: The CUDA device's index, or None for the host.
    """

    def __init__(self, name: str, x: Array, call: Call) -> None:
        self.shape: tuple[int, ...] = x.shape
        self.size = math.prod(self.shape)
        self.dtype = np.dtype(x.dtype.name)  # NumPy's one shared instance, for quick comparisons.
        self.device = call.device
        self._name = name
        # It leads every later `Call`, which then has the caller's device and kind of array.
        self._model = call.result(call.xp.zeros(1, x.dtype))
        self._makes_tensors = is_tensor(self._model)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, dtype=np.dtype(state["dtype"].name))

    @classmethod
    def of(cls, name: str, value: Any) -> tuple[Layout, Array]:
        """A point's layout, and a flat copy of it."""
        with Call(**{name: value}) as call:
            x = call.read(name, value)
            if x.size == 0:
                raise ValueError(f"{name} has shape {x.shape}; it must have at least one element")
            if not call.xp.isfinite(x).all():
                raise ValueError(f"{name} holds NaN or infinity; it must be finite")
            return cls(name, x, call), x.reshape(-1).copy()

    @property
    def xp(self) -> Any:
        """NumPy or CuPy."""
        return np if self.device is None else device_module()

    @property
    def backend(self) -> Backend:
        """The back end for flat vectors, and for rows of them."""
        return backend_for(on_device=self.device is not None)

    @property
    def is_numpy(self) -> bool:
        """Whether the caller's arrays are NumPy's, and so need no conversion."""
        return self.device is None and not self._makes_tensors

    def usable_workers(self, workers: Any) -> Any:
        """A count of workers or a Dask client. Only host arrays can be sent to them."""
        checked = check_workers(workers)
        if workers != 1 and self.device is not None:
            where = f"{self._name} is on cuda:{self.device}"
            raise ValueError(f"workers is {workers}, but {where}; it must be 1")
        return checked

    def entered(self) -> Call:
        """A context in which the parameters' device and stream are the current ones."""
        return Call(**{self._name: self._model})

    def export(self, flat: Array) -> Any:
        """A copy of a flat vector, or of rows of them, in the caller's shape and kind."""
        return self.hand_over(flat.copy())

    def hand_over(self, flat: Array) -> Any:
        """`export` without the copy, for an array that is not kept."""
        shaped = flat.reshape(flat.shape[:-1] + self.shape)
        return self.entered().result(shaped) if self._makes_tensors else shaped

    def read(self, name: str, value: Any, rows: int | None = None) -> Array:
        """A checked flat view or copy of something shaped like the parameters, or so many rows."""
        leading = () if rows is None else (rows,)
        shape = leading + self.shape
        # The usual case skips the intake, which costs more than a cheap gradient does.
        usual = type(value) is np.ndarray and value.shape == shape and value.dtype == self.dtype
        if usual and self.device is None:
            array = value
        else:
            array = self.entered().read(name, value, dtype=self.dtype, shape=shape)
        return array.reshape((*leading, self.size))


def stacked(arrays: list[Array]) -> Array:
    """A new array with these, which are alike, along its first axis."""
    xp = namespace(arrays[0])
    # For many short vectors this is several times as fast as `stack`.
    return xp.concatenate(arrays).reshape((len(arrays), *arrays[0].shape))
