"""A copy between layouts, by the array library."""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently


@ieee_silently
def copy(source: Array, target: Array) -> None:
    target[...] = source
