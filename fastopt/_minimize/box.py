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

_TINY_BOUND = 1e-5
_NEAR_ZERO = 1e-3  # Of the largest variable.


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

    def nears_tiny_bound(self, x: Array) -> bool:
        """Whether a variable is near a bound just beside 0, such as keeps it from log 0 or 1/0."""
        lower, upper = self
        tiny = ((lower > 0) & (lower <= _TINY_BOUND)) | ((upper < 0) & (upper >= -_TINY_BOUND))
        return bool((tiny & (abs(x) <= _NEAR_ZERO * float(abs(x).max()))).any())


class _Side(NamedTuple):
    """The lower or upper bounds as given.

    Attributes:
        values: Flat, in float64.
        is_plain: For each, whether it was a Python number, which has no dtype of its own.
    """

    values: Array
    is_plain: Array


def read_box(bounds: Any, packing: Packing) -> Box | None:
    """Check any form of `bounds` against x0. The result is None if no bound is finite."""
    if bounds is None:
        return None
    with packing.call() as call:
        if isinstance(bounds, Bounds):
            lower = _like_x0("bounds.lb", bounds.lb, -math.inf, packing, call)
            upper = _like_x0("bounds.ub", bounds.ub, math.inf, packing, call)
        else:
            lower, upper = _scipy_sides(bounds, packing.size, call.xp)
        box = _checked_box(lower, upper, packing)
        return box if any(call.xp.isfinite(side).any() for side in box) else None


def _like_x0(name: str, side: Any, absent: float, packing: Packing, call: Call) -> _Side:
    """One side of a `Bounds`."""
    tree, flat = packing.tree, call.xp.empty(packing.size, "float64")
    is_plain = call.xp.empty(packing.size, bool)
    leaves = tree.leaves(name, _spread(side, tree.root))
    for label, leaf, shape, place in zip(
        tree.labels(name), leaves, packing.shapes, packing.slices, strict=True
    ):
        is_plain[place] = not hasattr(leaf, "dtype")
        if isinstance(leaf, np.generic):
            leaf = leaf.item()  # A NumPy scalar is a number, and belongs to no device.
        array = call.read(label, absent if leaf is None else leaf, dtype="float64")
        if array.shape not in ((), shape):
            raise ValueError(
                f"{label} has shape {array.shape}; it must be a number or have shape {shape}, "
                "as in x0"
            )
        flat[place] = array.reshape(-1)
    return _Side(flat, is_plain)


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


def _scipy_sides(bounds: Any, size: int, xp: Any) -> list[_Side]:
    """Both sides of SciPy's `Bounds` or pairs. One entry may serve every variable."""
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
    return [
        _Side(
            xp.asarray(np.full(size, Call().read("bounds", side, dtype="float64"))),
            xp.full(size, isinstance(side, list)),
        )
        for side in (lows, highs)
    ]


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
def _checked_box(lower: _Side, upper: _Side, packing: Packing) -> Box:
    """The largest box of x's dtype within the bounds.

    Where there is none, as for lb = ub = 0.1 in float32, Python numbers are first rounded to that
    dtype. NumPy and PyTorch compare them so, and `lb <= x <= ub` therefore still holds.
    """
    xp, dtype = namespace(lower.values), packing.dtype
    box = Box(lower.values, upper.values)
    if dtype != box.lower.dtype:
        box = _rounded_inwards(*box)
        if not (fits := box.lower <= box.upper).all():
            compared = (
                xp.where(side.is_plain & ~fits, side.values.astype(dtype), side.values)
                for side in (lower, upper)
            )
            box = _rounded_inwards(*compared)
    nearest_to_zero = xp.maximum(box.lower, xp.minimum(box.upper, 0))
    impossible = ~((box.lower <= box.upper) & xp.isfinite(nearest_to_zero))
    if not impossible.any():
        return box
    first = int(impossible.argmax())
    low, high = float(lower.values[first]), float(upper.values[first])
    fault = f"no finite {dtype} lies between them"
    if math.isnan(low) or math.isnan(high):
        fault = "a bound must not be NaN"
    elif low > high:
        fault = "an upper bound is less than the corresponding lower bound"
    elif math.isfinite(low + high):
        fault += f". Give the bounds in {dtype}, or the variables in float64"
    raise ValueError(f"bounds for {_entry_name(first, packing)} are ({low}, {high}); {fault}")


def _entry_name(index: int, packing: Packing) -> str:
    leaf = next(leaf for leaf, place in enumerate(packing.slices) if index < place.stop)
    position = np.unravel_index(index - packing.slices[leaf].start, packing.shapes[leaf])
    return packing.tree.labels("x0")[leaf] + (str(list(map(int, position))) if position else "")


def _rounded_inwards(lower: Array, upper: Array) -> Box:
    """float64 bounds in float32. They cross where no float32 lies between them."""
    xp, wide_low, wide_high = namespace(lower), to_host(lower), to_host(upper)
    low, high = wide_low.astype("float32"), wide_high.astype("float32")
    return Box(
        xp.asarray(np.where(low < wide_low, np.nextafter(low, np.float32(np.inf)), low)),
        xp.asarray(np.where(high > wide_high, np.nextafter(high, np.float32(-np.inf)), high)),
    )
