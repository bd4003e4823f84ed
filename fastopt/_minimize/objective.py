"""The caller's objective as `minimize` sees it: checked, counted, and on flat vectors."""

import math
import operator
from collections.abc import Callable
from typing import Any

from fastopt import _checks
from fastopt._intake import Call, Packing, is_array, is_plain, on_host
from fastopt_kernels.arrays import Array, namespace


class OutOfEvaluations(Exception):
    """The objective was asked for one evaluation more than its budget."""


class Objective:
    """Calls `fun` and `jac` with arrays or trees like `x0`.

    Args:
        fun: Gives the value, or with `jac=True` the value and the gradient.
        jac: True, or a function that gives the gradient.
        args: Further arguments for both.
        packing: That of `x0`.

    Attributes:
        budget: How many calls of `fun` are allowed, if there is a limit.
        as_given: Gives a flat vector as an array or tree like `x0`, without a copy.
    """

    def __init__(
        self,
        fun: Callable[..., Any],
        jac: bool | Callable[..., Any],
        args: tuple[Any, ...],
        packing: Packing,
    ) -> None:
        self._fun = _checks.function("fun", fun)
        if jac is not True and not callable(jac):
            raise TypeError(
                "jac must be True, if fun returns (value, gradient), or a function that gives the "
                f"gradient; got {jac!r}. minimize takes no finite differences, but the methods in "
                "fastopt.interop.scipy do"
            )
        self._jac = jac if callable(jac) else None
        if not isinstance(args, tuple):
            raise TypeError(f"args must be a tuple, got {type(args).__name__}")
        self._args = args
        self._packing = packing
        # One array needs no packing, which costs as much as a small problem's iteration.
        self._shape = packing.shapes[0] if packing.tree.root is None else None
        self.as_given = packing.unpack if self._shape is None else _shaper(packing)
        self.budget: int | None = None
        self.nfev = 0

    def __call__(self, point: Array) -> tuple[float, Array]:
        """The value and the flat gradient at a flat point, which the caller's functions may spoil.

        The gradient may be a buffer that the caller reuses: copy it to keep it.
        """
        if self.budget is not None and self.nfev >= self.budget:
            raise OutOfEvaluations(f"reached maxfun = {self.budget} evaluations")
        self.nfev += 1
        if self._jac is None:
            returned = self._fun(self.as_given(point), *self._args)
            if not isinstance(returned, (tuple, list)) or len(returned) != 2:
                raise _not_a_pair(returned)
            value, gradient = returned
            value = real_number(value)
        else:
            value = real_number(self._fun(self.as_given(point.copy()), *self._args))
            # Outside the domain, `jac` might well raise.
            finite = math.isfinite(value)
            gradient = self._jac(self.as_given(point), *self._args) if finite else None
        if gradient is None and not math.isfinite(value):
            return value, namespace(point).full(point.size, math.nan, dtype=point.dtype)
        if self._shape is None:
            return value, self._packing.pack("the gradient", gradient)
        if type(point) is not type(gradient) or not is_plain(gradient, self._shape, point.dtype):
            with self._packing.call() as call:
                gradient = call.read("the gradient", gradient, dtype=point.dtype, shape=self._shape)
                if len(call.stream_owners) > 1:  # Its own stream may reuse it once this call ends.
                    gradient = gradient.copy()
        return value, gradient.ravel()


def _shaper(packing: Packing) -> Callable[[Array], Any]:
    call, (shape,) = packing.call(), packing.shapes
    if call.is_led_by_tensor:
        return lambda flat: call.result(flat.reshape(shape))
    return operator.methodcaller("reshape", shape) if len(shape) != 1 else lambda flat: flat


def _not_a_pair(returned: Any) -> TypeError:
    found = type(returned).__name__
    if isinstance(returned, (tuple, list)):
        found += f" of length {len(returned)}"
    return TypeError(f"with jac=True, fun must return (value, gradient); got {found}")


def real_number(value: Any) -> float:
    if isinstance(value, float):
        return float(value)
    name = "the value of fun"
    if isinstance(value, tuple):
        raise TypeError(f"{name} is a tuple; pass jac=True if fun returns (value, gradient)")
    if is_array(value):
        value = on_host(name, value)
    array = Call().read(name, value, dtype="float64")
    if array.size != 1:
        raise ValueError(f"{name} has shape {array.shape}; it must be a single number")
    return float(array.item())
