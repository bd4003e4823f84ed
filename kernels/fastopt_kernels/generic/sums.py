"""Reductions that several families share."""

from fastopt_kernels.arrays import Array, namespace


def euclidean_norm(array: Array, axis: int | None = None) -> Array:
    """The norm in float64, scaled so that no square overflows or vanishes."""
    xp = namespace(array)
    wide = array.astype("float64")
    if wide.size == 0:
        return wide.sum(axis=axis)
    largest = abs(wide).max(axis=axis, keepdims=True)
    scale = xp.where(xp.isfinite(largest) & (largest > 0), largest, 1.0)
    norms = xp.sqrt(xp.square(wide / scale).sum(axis=axis, keepdims=True)) * scale
    return norms.squeeze(axis=axis)
