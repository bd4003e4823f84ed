"""Which back end serves a call."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

from fastopt import _checks
from fastopt_kernels import cpu, cuda
from fastopt_kernels.interface import Backend

_requested: ContextVar[str] = ContextVar("fastopt_backend", default="auto")


@contextmanager
def use_backend(name: Literal["auto", "generic"]) -> Iterator[None]:
    """Choose the kernels for calls made inside this block, in this thread.

    Args:
        name: "generic" forces plain array expressions, which are slower but compile nothing.
            "auto", the default, uses the fused `cpu` or `cuda` kernels, as the arrays require.

    Example:
        >>> import fastopt
        >>> with fastopt.use_backend("generic"):
        ...     fastopt.gradient_stats([[1.0], [3.0]]).mean
        array([2.])
    """
    token = _requested.set(_checks.choice("name", name, ("auto", "generic")))
    try:
        yield
    finally:
        _requested.reset(token)


def backend_for(*, on_device: bool) -> Backend:
    """The back end for arrays whose layout suits the fused kernels."""
    if _requested.get() == "generic":
        return "generic"
    if not on_device:
        return _host_backend()
    reason = cuda.unavailable_reason()
    if reason is None:
        return "cuda"
    _warn_once(reason)
    return "generic"


@functools.cache
def _host_backend() -> Backend:
    return "cpu" if cpu.is_usable() else "generic"


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"fastopt is using unfused CuPy operations, which are slower, because {reason}. "
        "Install fastopt's cuda12 or cuda13 extra for the fused kernels.",
        RuntimeWarning,
        stacklevel=5,
    )
