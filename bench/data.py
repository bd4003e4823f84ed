"""Random inputs, and copies of them for each contender."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def normal(shape: int | tuple[int, ...], dtype: DTypeLike, *, seed: int) -> NDArray[Any]:
    """Standard normal numbers: zeros or constants would flatter some contenders."""
    rng: Any = np.random.default_rng(seed)
    values: NDArray[Any] = rng.standard_normal(shape, dtype=dtype)
    return values


def copy_to(device: str, array: NDArray[Any]) -> Any:
    """A fresh copy: a NumPy array for "cpu", a CuPy array for "cuda"."""
    if device == "cpu":
        return array.copy()
    from fastopt_kernels.arrays import device_module

    return device_module().asarray(array)


def to_numpy(array: Any) -> NDArray[Any]:
    """A number, or a NumPy, CuPy, PyTorch or JAX array, as an array on the host."""
    if hasattr(array, "detach"):
        return np.asarray(array.detach().cpu())
    return np.asarray(array.get() if hasattr(array, "get") else array)
