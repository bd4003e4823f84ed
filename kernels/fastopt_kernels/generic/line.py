"""The vector work of a line search."""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently, namespace, to_host


@ieee_silently
def trial_point(
    x: Array, direction: Array, step: float, gradient: Array, out: Array
) -> tuple[float, bool]:
    xp, wide = namespace(x), direction.astype("float64")
    out[...] = x - step * wide
    sums = xp.stack([(gradient * wide).sum(), (~xp.isfinite(out)).sum().astype("float64")])
    dot, non_finite = to_host(sums).tolist()
    return dot, non_finite > 0


@ieee_silently
def measure_gradient(gradient: Array, direction: Array) -> tuple[float, float]:
    wide = gradient.astype("float64")
    summary = namespace(gradient).stack([(wide * direction).sum(), abs(wide).max()])
    dot, largest = to_host(summary).tolist()
    return dot, largest


@ieee_silently
def take_step(
    x: Array, direction: Array, step: float, gradient: Array, new: Array, y: Array
) -> None:
    new_x = (x - step * direction.astype("float64")).astype(x.dtype)
    direction[...], y[...] = new_x - x, new - gradient
    x[...], gradient[...] = new_x, new
