"""Checks of scalar arguments. Each returns the value as a plain Python object, or refuses it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import numpy as np

Option = TypeVar("Option")
Function = TypeVar("Function", bound=Callable[..., Any])


class NonFiniteError(FloatingPointError, ValueError):
    """An optimizer refused a step that was not finite. Either base class catches it."""


def number(
    name: str,
    value: Any,
    *,
    at_least: float | None = None,
    above: float | None = None,
    below: float | None = None,
    at_most: float | None = None,
    finite: bool = True,
) -> float:
    """A real number within the bounds given. NaN is always refused; 0-d arrays are accepted."""
    real: float = value if type(value) is float else _real(name, value)
    if (
        (math.isfinite(real) or not (finite or math.isnan(real)))
        and (at_least is None or real >= at_least)
        and (above is None or real > above)
        and (below is None or real < below)
        and (at_most is None or real <= at_most)
    ):
        return real
    bounds = {"at least": at_least, "above": above, "below": below, "at most": at_most}
    limits = " and ".join(
        f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None
    )
    needed = f"a {'finite ' if finite else ''}number {limits}".rstrip()
    raise ValueError(f"{name} must be {needed}, got {real!r}")


def loss_value(loss: Any) -> float:
    """What a closure returned, which may be a tensor in a graph. It need not be finite."""
    try:
        return float(loss.detach() if hasattr(loss, "detach") else loss)
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(f"the loss must be one real number, got {loss!r}") from None


def count(name: str, value: Any, *, at_least: int = 1) -> int:
    """A whole number. Floats and booleans are refused, since they usually mean a slip."""
    if type(value) is not int:
        try:
            if isinstance(value, bool):
                raise TypeError
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if value < at_least:
        raise ValueError(f"{name} must be at least {at_least}, got {value}")
    return int(value)


def flag(name: str, value: object) -> bool:
    """True or False. Other objects are refused, since "no" would count as true."""
    if value is True or value is False:
        return value
    if isinstance(value, np.bool_):
        return bool(value)
    raise TypeError(f"{name} must be True or False, got {value!r}")


def choice(name: str, value: Option, options: Collection[Option]) -> Option:
    """One of a few strings."""
    if isinstance(value, str) and value in options:
        return value
    raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}; got {value!r}")


def function(name: str, value: Function) -> Function:
    """Something that can be called."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, got {type(value).__name__}")
    return value


def _real(name: str, value: Any) -> float:
    shape, dtype = getattr(value, "shape", ()), str(getattr(value, "dtype", ""))
    if not (
        isinstance(value, (str, bytes, bool)) or shape or "complex" in dtype or "bool" in dtype
    ):
        try:
            return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
    raise TypeError(f"{name} must be a real number, got {value!r}")
