"""Other libraries' bfloat16 arrays as ours, and back. Ours have the dtype `BFLOAT16`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from fastopt_kernels.arrays import Array
from fastopt_kernels.dtypes import BFLOAT16, raw


def from_ml_dtypes(array: Array) -> Array:
    """An array of `ml_dtypes.bfloat16` viewed as ours. Any other as it is."""
    ml_dtypes = sys.modules.get("ml_dtypes")
    return array.view(BFLOAT16) if ml_dtypes and array.dtype == ml_dtypes.bfloat16 else array


def to_ml_dtypes(array: Array) -> Array:
    """The inverse, for an array that a caller will get. Without that package, it stays ours."""
    if array.dtype != BFLOAT16:
        return array
    try:
        import ml_dtypes
    except ImportError:
        return array
    return array.view(ml_dtypes.bfloat16)


def as_tensor(array: Array) -> Any:
    """A NumPy or CuPy array, bfloat16 or not, as a PyTorch tensor that shares its memory."""
    torch, array = sys.modules["torch"], from_ml_dtypes(array)
    if array.dtype == BFLOAT16:
        return as_tensor(raw(array)).view(torch.bfloat16)
    on_host = isinstance(array, (np.ndarray, np.generic))
    return torch.from_numpy(np.asarray(array)) if on_host else torch.from_dlpack(array)
