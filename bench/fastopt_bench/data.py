"""Random inputs, copies of them for each contender, and the error of its results."""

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

    if array.dtype.name == "bfloat16":  # As bits, which any CuPy can copy.
        return device_module().asarray(array.view("uint16")).view(array.dtype)
    return device_module().asarray(array)


def to_numpy(array: Any) -> NDArray[Any]:
    """A number, or a NumPy, CuPy, PyTorch or JAX array, as an array on the host."""
    if hasattr(array, "detach"):
        is_16_bit = array.is_floating_point() and array.itemsize == 2  # NumPy has no bfloat16.
        return np.asarray((array.float() if is_16_bit else array).detach().cpu())
    return np.asarray(array.get() if hasattr(array, "get") else array)


def relative_error(result: Any, exact: Any) -> float:
    """The largest difference as a share of the largest exact entry; of several arrays, the worst.

    A result that is not finite where it should be has an infinite error.
    """
    if isinstance(exact, (list, tuple)):
        return max(relative_error(*pair) for pair in zip(result, exact, strict=True))
    found, wanted = to_numpy(result), to_numpy(exact)
    if found.size != wanted.size:
        raise ValueError(f"a result has shape {found.shape}, but the exact one has {wanted.shape}")
    difference = np.abs(np.subtract(found.reshape(wanted.shape), wanted, dtype=np.float64))
    error = float(difference.max(initial=0) / (np.abs(wanted).max(initial=0) or 1))
    return np.inf if np.isnan(error) else error
