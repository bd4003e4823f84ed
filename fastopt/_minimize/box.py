"""Bounds: the forms in which callers give them, and the flat, checked box that a run keeps to."""

from __future__ import annotations

import math
import sys
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt._intake import Call, Packing, is_array, on_host
from fastopt._intake.trees import is_branch
from fastopt_kernels.arrays import Array, ieee_silently, namespace, to_host
from fastopt_kernels.formulas.box import is_held

_INSET = 0.9


@dataclass(frozen=True, eq=False)
class Bounds:
    """The box lb <= x <= ub, for `minimize`.

    Each side is a number, or an array or tree like `x0`, on its device. In a tree, a number may
    stand for a whole leaf or branch. Infinity or None means no bound, and lb = ub fixes a variable.

    Example:
        >>> import fastopt
        >>> def fun(x):
        ...     return x @ x, 2 * x
        >>> fastopt.minimize(fun, [3.0, 3.0], jac=True, bounds=fastopt.Bounds(1, [2, 4])).x
        array([1., 1.])
    """

    lb: Any = -math.inf
    ub: Any = math.inf


class Box(NamedTuple):
    """Flat bounds, of the dtype and on the device of a run's x."""

    lower: Array
    upper: Array

    def clip(self, x: Array) -> None:
        x.clip(self.lower, self.upper, out=x)

    def projected(self, x: Array, gradient: Array) -> Array:
        """The gradient, with zeros where it holds a variable on its bound."""
        return namespace(x).where(is_held(x, gradient, *self), 0, gradient)

    @ieee_silently
    def inset(self, x: Array) -> Box:
        """The box that reaches from x most of the way to each bound."""
        return Box(*((x + _INSET * (side - x)).clip(*self) for side in self))

    @ieee_silently
    def clipped_gradient(self, x: Array, gradient: Array) -> Array:
        """x - clip(x - gradient), in a form that does not cancel for a large x."""
        return gradient.clip(x - self.upper, x - self.lower)


def read_box(bounds: Any, packing: Packing) -> Box | None:
    """Check any form of `bounds` against x0. The result is None if no bound is finite."""
    if bounds is None:
        return None
    with packing.call() as call:
        if isinstance(bounds, Bounds):
            lower = _like_x0("bounds.lb", bounds.lb, -math.inf, packing, call)
            upper = _like_x0("bounds.ub", bounds.ub, math.inf, packing, call)
        else:
            lower, upper = map(call.xp.asarray, _scipy_sides(bounds, packing.size))
        _refuse_impossible(lower, upper, packing)
        if not (call.xp.isfinite(lower).any() or call.xp.isfinite(upper).any()):
            return None
        return Box(lower, upper) if packing.dtype == lower.dtype else _narrowed(lower, upper)


def _like_x0(name: str, side: Any, absent: float, packing: Packing, call: Call) -> Array:
    """One side of a `Bounds`, as a flat float64 copy."""
    tree, flat = packing.tree, call.xp.empty(packing.size, "float64")
    leaves = tree.leaves(name, _spread(side, tree.root))
    for label, leaf, shape, place in zip(
        tree.labels(name), leaves, packing.shapes, packing.slices, strict=True
    ):
        if isinstance(leaf, np.generic):
            leaf = leaf.item()  # A NumPy scalar is a number, and belongs to no device.
        array = call.read(label, absent if leaf is None else leaf, dtype="float64")
        if array.shape not in ((), shape):
            raise ValueError(
                f"{label} has shape {array.shape}; it must be a number or have shape {shape}, "
                "as in x0"
            )
        flat[place] = array.reshape(-1)
    return flat


def _spread(side: Any, branch: Any) -> Any:
    """A side in which each number that stands for a branch of x0 is repeated for its leaves."""
    if branch is None:
        return side
    if side is None or np.isscalar(side) or getattr(side, "shape", None) == ():
        return branch.build(side for _ in branch.paths())
    if not is_branch(side):
        return side
    children = dict(zip(branch.keys, branch.children, strict=True))
    if isinstance(side, (list, tuple)):
        return [_spread(entry, children.get(key)) for key, entry in enumerate(side)]
    return {key: _spread(entry, children.get(key)) for key, entry in dict(side).items()}


def _scipy_sides(bounds: Any, size: int) -> list[Array]:
    """Both sides of SciPy's `Bounds` or pairs, on the host. One entry may serve every variable."""
    optimize = sys.modules.get("scipy.optimize")
    if optimize is not None and isinstance(bounds, optimize.Bounds):
        lows, highs = np.ravel(bounds.lb), np.ravel(bounds.ub)
        if lows.dtype == object or highs.dtype == object:
            lows, highs = _sides_of_pairs(zip(lows, highs, strict=True))
    elif is_array(bounds) and not (isinstance(bounds, np.ndarray) and bounds.dtype == object):
        pairs = on_host("bounds", bounds)
        if pairs.ndim != 2 or pairs.shape[1] != 2:
            raise ValueError(f"bounds has shape {pairs.shape}; it must have shape ({size}, 2)")
        lows, highs = pairs.T
    else:
        lows, highs = _sides_of_pairs(bounds)
    if len(lows) not in (1, size):
        raise ValueError(
            f"the number of bounds is not compatible with the length of x0: {len(lows)} and {size}"
        )
    return [np.full(size, Call().read("bounds", side, dtype="float64")) for side in (lows, highs)]


def _sides_of_pairs(pairs: Any) -> tuple[Any, Any]:
    def number(end: Any, absent: float) -> Any:
        if end is None:
            return absent
        return end if isinstance(end, (float, int)) else np.asarray(end).item()

    try:
        pairs = list(pairs)
        lows = [number(low, -math.inf) for low, _ in pairs]
        return lows, [number(high, math.inf) for _, high in pairs]
    except (TypeError, ValueError) as error:
        raise TypeError(
            "bounds must be a Bounds(lb, ub), or a (low, high) pair of numbers for each variable"
        ) from error


@ieee_silently
def _refuse_impossible(lower: Array, upper: Array, packing: Packing) -> None:
    xp = namespace(lower)
    nearest = xp.maximum(lower, xp.minimum(upper, 0)).astype(packing.dtype)
    impossible = ~((lower <= upper) & xp.isfinite(nearest))
    if not impossible.any():
        return
    first = int(impossible.argmax())
    low, high = float(lower[first]), float(upper[first])
    fault = f"no finite {packing.dtype} lies between them"
    if math.isnan(low) or math.isnan(high):
        fault = "a bound must not be NaN"
    elif low > high:
        fault = "an upper bound is less than the corresponding lower bound"
    raise ValueError(f"bounds for {_entry_name(first, packing)} are ({low}, {high}); {fault}")


def _entry_name(index: int, packing: Packing) -> str:
    leaf = next(leaf for leaf, place in enumerate(packing.slices) if index < place.stop)
    position = np.unravel_index(index - packing.slices[leaf].start, packing.shapes[leaf])
    return packing.tree.labels("x0")[leaf] + (str(list(map(int, position))) if position else "")


@ieee_silently
def _narrowed(lower: Array, upper: Array) -> Box:
    """The float32 box within a float64 one. Bounds with no float32 between them are rounded."""
    xp, wide_low, wide_high = namespace(lower), to_host(lower), to_host(upper)
    low, high = wide_low.astype("float32"), wide_high.astype("float32")
    inner_low = np.where(low < wide_low, np.nextafter(low, np.float32(np.inf)), low)
    inner_high = np.where(high > wide_high, np.nextafter(high, np.float32(-np.inf)), high)
    fits = inner_low <= inner_high
    return Box(
        xp.asarray(np.where(fits, inner_low, low)), xp.asarray(np.where(fits, inner_high, low))
    )
