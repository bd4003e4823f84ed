"""The vector work of a line search."""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently, namespace


@ieee_silently
def trial_point(x: Array, direction: Array, step: float, kept: Array, lent: Array) -> Array:
    kept[...] = x - step * direction.astype("float64")
    lent[...] = kept
    return (~namespace(x).isfinite(kept)).sum(keepdims=True).astype("float64")


@ieee_silently
def measure_gradient(gradient: Array, direction: Array, kept: Array | None) -> Array:
    if kept is not None:
        kept[...] = gradient
    wide = gradient.astype("float64")
    return namespace(gradient).stack([(wide * direction).sum(), abs(wide).max()])


@ieee_silently
def curvature_pair(new_x: Array, new_gradient: Array, x: Array, gradient: Array) -> None:
    x[...] = new_x - x
    gradient[...] = new_gradient - gradient
