"""A contender's error against the float64 answer."""

from __future__ import annotations

from typing import Any

import numpy as np

from bench.data import to_numpy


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
