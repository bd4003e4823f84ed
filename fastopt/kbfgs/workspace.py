"""K-BFGS's settings, and the means by which one step does its work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastopt import _checks
from fastopt.kbfgs.products import Products
from fastopt.quasi_newton.lbfgs import _float_dtype
from fastopt_kernels.arrays import Array, ieee_silently
from fastopt_kernels.interface.kbfgs import KBFGSKernels

AVERAGING = 0.9
"""The share of itself that each moving average keeps at a step."""


class Method(NamedTuple):
    """The settings that give the state its form and meaning, and so are fixed for a run."""

    memory: int | None
    input_memory: int | None
    full_batch: bool
    dtype: np.dtype[Any]


class Rates(NamedTuple):
    """The settings that may differ from step to step."""

    lr: float
    damping: float
    weight_decay: float


def checked_method(memory: Any, input_memory: Any, full_batch: Any, dtype: Any) -> Method:
    return Method(
        None if memory is None else _checks.count("memory", memory),
        None if input_memory is None else _checks.count("input_memory", input_memory),
        _checks.flag("full_batch", full_batch),
        np.dtype(_float_dtype("dtype", dtype)),
    )


def checked_rates(lr: Any, damping: Any, weight_decay: Any) -> Rates:
    return Rates(
        _checks.number("lr", lr, at_least=0),
        _checks.number("damping", damping, above=0, at_most=1),
        _checks.number("weight_decay", weight_decay, at_least=0),
    )


@dataclass(frozen=True)
class Workspace:
    """What the layers share during one call.

    Attributes:
        xp: NumPy or CuPy.
        buffers: Two flat arrays in the state's dtype, which the layers use in turn.
    """

    xp: Any
    kernels: KBFGSKernels
    products: Products
    buffers: tuple[Array, Array]
    rates: Rates

    @property
    def dtype(self) -> Any:
        return self.buffers[0].dtype

    @property
    @ieee_silently
    def lr(self) -> Any:
        return self.dtype.type(self.rates.lr)

    def scratch(self, which: int, rows: int, columns: int) -> Array:
        """A matrix in C order, which lasts until that buffer is next asked for."""
        return self.buffers[which][: rows * columns].reshape(rows, columns)
