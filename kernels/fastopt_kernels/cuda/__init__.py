"""Fused Numba-CUDA kernels for CuPy arrays."""

import functools
import importlib


@functools.cache
def unavailable_reason() -> str | None:
    """Why these kernels cannot be compiled here, or None if they can."""
    try:
        importlib.import_module("fastopt_kernels.cuda.runtime")
    except ImportError as error:
        return str(error)
    return None
