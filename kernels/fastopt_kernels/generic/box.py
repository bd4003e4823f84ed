"""The vector work of a line search in a box."""

from __future__ import annotations

from fastopt_kernels.arrays import Array, ieee_silently, namespace, to_host
from fastopt_kernels.formulas.box import is_held
from fastopt_kernels.interface.box import ClippedPath


@ieee_silently
def clipped_point(path: ClippedPath, gradient: Array, out: Array) -> tuple[float, float, float]:
    x, direction, _, lower, upper = path
    xp = namespace(x)
    held = is_held(x, gradient, lower, upper) | is_held(x, direction, lower, upper)
    direction[...] = xp.where(held, 0, direction)
    out[...] = _point(path)
    origin, heading = x.astype("float64"), direction.astype("float64")
    rates = xp.where(heading != 0, heading / (origin - xp.where(heading > 0, lower, upper)), 0)
    return _numbers((gradient * heading).sum(), (gradient * (out - origin)).sum(), abs(rates).max())


@ieee_silently
def measure_projected(path: ClippedPath, new: Array) -> tuple[float, float, float]:
    x, direction, _, lower, upper = path
    xp, point, wide = namespace(x), _point(path), new.astype("float64")
    return _numbers(
        (wide * xp.where(is_held(point, direction, lower, upper), 0, direction)).sum(),
        (wide * (point - x.astype("float64"))).sum(),
        abs(xp.where(is_held(point, new, lower, upper), 0, wide)).max(),
    )


@ieee_silently
def take_clipped_step(
    path: ClippedPath, gradient: Array, new: Array, y: Array, projected: Array
) -> None:
    x, direction, _, lower, upper = path
    xp, point = namespace(x), _point(path)
    y[...] = xp.where(is_held(x, direction, lower, upper), 0, new - gradient)
    projected[...] = xp.where(is_held(point, new, lower, upper), 0, new)
    direction[...] = point - x
    x[...], gradient[...] = point, new


def _point(path: ClippedPath) -> Array:
    x, direction, step, lower, upper = path
    return (x - step * direction.astype("float64")).astype(x.dtype).clip(lower, upper)


def _numbers(*results: Array) -> tuple[float, float, float]:
    first, second, third = to_host(namespace(results[0]).stack(results)).tolist()
    return first, second, third
