"""A copy between layouts, by the array library."""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently
from fastopt_kernels.dtypes import raw
from fastopt_kernels.generic.rounding import widened


@ieee_silently
def copy(source: Array, target: Array) -> None:
    raw(target)[...] = raw(source) if source.dtype == target.dtype else widened(source)
