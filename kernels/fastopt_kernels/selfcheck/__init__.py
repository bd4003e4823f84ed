"""Small cases that run every kernel, for `fastopt info --check` and the CUDA checks in the tests.

`selfcheck/f.py` holds the cases of the family `f`, and is found by its name. A case calls a back
end, and returns all that was computed or written::

    @case(moves="k·n + 2n")
    def gradient_stats_wide(kernels: Statistics, make: Inputs) -> object:
        return kernels.gradient_stats(make.normal(3, 1100))

It is run in float32 and float64 with the same seed on each back end, and must return what it does
on `generic`: arrays, numbers, enums or None, nested in tuples and lists. Between them a family's
cases must launch each of its CUDA kernels. The simulator runs them too, as Python, one thread at a
time, so use a few blocks at most, and sizes that leave the last one partly filled.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastopt_kernels import interface
from fastopt_kernels.arrays import Array, device_module
from fastopt_kernels.dtypes import DType, raw
from fastopt_kernels.generic.rounding import store
from fastopt_kernels.interface import Backend, Family

DTYPES = ("float32", "float64")


class Inputs:
    """Makes a case's arrays, in the dtype and on the device that are being checked.

    Attributes:
        xp: NumPy or CuPy.
        dtype: float32 or float64.
        rng: A seeded generator, for inputs that are built on the host and passed to `array`.
    """

    def __init__(self, xp: Any, dtype: DTypeLike) -> None:
        self.xp = xp
        self.dtype = np.dtype(dtype)
        self.rng = np.random.default_rng(0)

    def array(self, values: ArrayLike, dtype: DTypeLike | None = None) -> Array:
        """A copy of host values in C order. Give `dtype` for indices, or for float64 scalars."""
        return self.xp.asarray(np.array(values, dtype or self.dtype, order="C"))

    def normal(self, *shape: int) -> Array:
        return self.array(self.rng.standard_normal(shape))

    def sixteen_bit(self, dtype: DType, *shape: int) -> Array:
        """`positive` values, in bfloat16 or float16."""
        host = np.empty(shape, dtype)
        store(host, self.rng.uniform(0.5, 1.5, shape).astype("float32"))
        return self.xp.asarray(raw(host)).view(dtype)

    def positive(self, *shape: int, scale: float = 1.0) -> Array:
        return self.array(self.rng.uniform(0.5 * scale, 1.5 * scale, shape))


@dataclass(frozen=True)
class SelfCheck:
    family: str
    operation: str
    function: Callable[[Any, Inputs], object]
    moves: str

    @property
    def name(self) -> str:
        return f"{self.family}.{self.operation}"

    def run(self, backend: Backend, dtype: DTypeLike) -> object:
        xp = device_module() if backend == "cuda" else np
        return self.function(Family[Any](self.family).on(backend), Inputs(xp, dtype))


def case(*, moves: str) -> Callable[[Callable[[Any, Inputs], object]], SelfCheck]:
    """Declare a case. Name it for the operation, which is a row in docs/cuda-kernels.md.

    Args:
        moves: How many elements the CUDA kernels read and write in device memory, as a formula
            in the operation's sizes. Partial sums and other small terms are left out.
    """

    def declare(function: Callable[[Any, Inputs], object]) -> SelfCheck:
        return SelfCheck(function.__module__.rpartition(".")[2], function.__name__, function, moves)

    return declare


def families() -> list[str]:
    """The name of every kernel family."""
    return [module.name for module in pkgutil.iter_modules(interface.__path__)]


def cases_of(family: str) -> list[SelfCheck]:
    """The cases that its module declares, and any that it builds in a list named CASES."""
    module = importlib.import_module(f"{__name__}.{family}")
    declared = [value for value in vars(module).values() if isinstance(value, SelfCheck)]
    return [*declared, *getattr(module, "CASES", ())]


def all_cases() -> list[SelfCheck]:
    return [found for family in families() for found in cases_of(family)]
