"""Checks of the settings that the operators share."""

from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._intake import FLOATS


def checked_gamma(name: str, gamma: object) -> float | None:
    """The number, or None for "auto"."""
    if not isinstance(gamma, str):
        return _checks.number(name, gamma, above=0)
    if gamma != "auto":
        raise ValueError(f"{name} must be 'auto' or a positive number, got {gamma!r}")
    return None


def float_dtype(name: str, dtype: Any) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if "torch." in str(dtype) else dtype)
    except TypeError:
        found = None
    if found is None or found not in FLOATS:
        raise TypeError(f"{name} must be float32 or float64, got {dtype!r}")
    return found


def checked_history_dtype(value: object) -> np.dtype[Any] | None:
    """float32, or None for the vectors' own dtype. No history is wider, so float64 means that."""
    dtype = float_dtype("history_dtype", value)
    return dtype if dtype == FLOATS[0] else None
