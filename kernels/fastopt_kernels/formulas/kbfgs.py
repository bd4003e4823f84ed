"""How K-BFGS stores an average."""

from __future__ import annotations

from fastopt_kernels.interface.kbfgs import Blend


def flushed(c: Blend, value: float) -> float:
    """Zero in place of a subnormal number."""
    return c.tiny - c.tiny if abs(value) < c.tiny else value
