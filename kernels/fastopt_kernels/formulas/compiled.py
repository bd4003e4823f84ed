"""Teaches Numba the first-order formulas, on the CPU and on a GPU alike."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any

from numba import types
from numba.extending import overload, register_jitable
from numba.np.numpy_support import as_dtype

from fastopt_kernels.formulas import elementwise, first_order, squares
from fastopt_kernels.formulas.elementwise import constants, constants_of
from fastopt_kernels.formulas.first_order import apply

__all__ = ["apply"]

_OPTIONS = {"error_model": "numpy", "forceinline": True}


@overload(apply, jit_options=_OPTIONS)
def _apply(c, g, written):  # type: ignore[no-untyped-def]  # Numba compares annotations.
    # Passing the function as an argument instead would defeat the disk cache.
    function = register_jitable(**_OPTIONS)(c.instance_class.function)
    return lambda c, g, written: function(c, g, *written)


@overload(constants)
def _constants(like):  # type: ignore[no-untyped-def]
    numbers = constants_of(as_dtype(getattr(like, "dtype", like)))
    return lambda like: numbers


def _for_scalars(function: Callable[..., Any], body: Callable[..., Any]) -> None:
    def choose(*arguments: Any) -> Any:
        return body if isinstance(arguments[0], (types.Float, types.Boolean)) else None

    overload(function, strict=False)(choose)


_for_scalars(elementwise.sqrt, lambda value: math.sqrt(value))
_for_scalars(elementwise.where, lambda condition, a, b: a if condition else b)
_for_scalars(elementwise.none_negative, lambda value: value >= constants(value).zero)
_for_scalars(elementwise.larger_sum, elementwise.larger_sum)

for _module in (first_order, squares):
    for _, _function in inspect.getmembers(_module, inspect.isfunction):
        if _function.__module__ == _module.__name__ and _function is not apply:
            register_jitable(**_OPTIONS)(_function)
