"""The vector work of a line search."""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently, namespace


@ieee_silently
def trial_point(x: Array, direction: Array, step: float, gradient: Array, out: Array) -> Array:
    xp, wide = namespace(x), direction.astype("float64")
    out[...] = x - step * wide
    return xp.stack([(gradient * wide).sum(), (~xp.isfinite(out)).sum().astype("float64")])


@ieee_silently
def measure_gradient(gradient: Array, direction: Array) -> Array:
    wide = gradient.astype("float64")
    return namespace(gradient).stack([(wide * direction).sum(), abs(wide).max()])


@ieee_silently
def take_step(
    x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array
) -> None:
    new_x = (x - step * direction.astype("float64")).astype(x.dtype)
    direction[...], y[...] = new_x - x, new - gradient
    x[...], gradient[...] = new_x, new
