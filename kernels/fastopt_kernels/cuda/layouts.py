"""CuPy's copy is already one launch for any strides and dtypes."""

from fastopt_kernels.generic.layouts import copy

__all__ = ["copy"]
