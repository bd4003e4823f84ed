"""The slots beside each parameter: what they are stored in, and the seed of their rounding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastopt import _checks
from fastopt.first_order.settings import CheckedSettings, optional
from fastopt_kernels.arrays import Array
from fastopt_kernels.dtypes import BFLOAT16, FLOAT16, dtype_name


class Slot(NamedTuple):
    """An array that an optimizer keeps beside each parameter."""

    key: str  # In saved state.
    start: float = 0.0
    sums_squares: bool = False  # If so, a negative value is one that outgrew the dtype.
    cancels: bool = False  # It enters a difference that 16 bits would leave all rounding.


def any_16_bit(arrays: Sequence[Array]) -> bool:
    return any(array.itemsize == 2 for array in arrays)


def refuse_float16(name: str, moments: Array) -> None:
    if moments.dtype == FLOAT16:
        raise TypeError(
            f"{name} has dtype float16, whose range is too small for it; "
            "it must be float32 or bfloat16"
        )


def checked_seed(name: str, value: Any) -> int:
    seed = _checks.count(name, value, at_least=0)
    if seed >= 1 << 64:
        raise ValueError(f"{name} must be below 2**64, got {seed}")
    return seed


def _name_of(dtype: Any) -> str:
    """What a string, or a dtype or scalar type of NumPy's, ml_dtypes' or PyTorch's, stands for."""
    if isinstance(dtype, (np.dtype, type)):
        return dtype_name(np.dtype(dtype))
    return str(dtype).removeprefix("torch.")


def _moment_dtype(name: str, value: Any) -> str:
    found = _name_of(value)
    if found not in ("bfloat16", "float32"):
        cause = ", whose range is too small for moments" if found == "float16" else ""
        raise ValueError(f"{name} must be bfloat16, float32 or None; got {found}{cause}")
    return found


class Storage(CheckedSettings):
    """How an optimizer stores its slots, and what keys the random bits of its rounding."""

    SETTINGS: ClassVar = {"moment_dtype": optional(_moment_dtype), "seed": checked_seed}
    DEFAULTS: ClassVar = {"moment_dtype": None, "seed": 0}

    def slot_dtype(self, label: str, param_dtype: Any, slots: Sequence[Slot]) -> str:
        """The name of the dtype of a parameter's slots. `label` is the parameter's, for errors."""
        own = _name_of(param_dtype)
        cancelling = [slot.key for slot in slots if slot.cancels]
        if self.moment_dtype is None:
            return "float32" if own == "float16" or (own == "bfloat16" and cancelling) else own
        if self.moment_dtype == "bfloat16" and cancelling:
            raise ValueError(
                "moment_dtype is bfloat16, which is too coarse for the variance that comes from "
                f"{' and '.join(cancelling)}; it must be float32 or None"
            )
        if own == "float64":
            raise TypeError(
                f"moment_dtype is {self.moment_dtype}, but {label} is float64, whose moments "
                "must be float64 too"
            )
        return str(self.moment_dtype)

    def slot_array_dtype(
        self, label: str, param_dtype: np.dtype[Any], slots: Sequence[Slot]
    ) -> np.dtype[Any]:
        name = self.slot_dtype(label, param_dtype, slots)
        return BFLOAT16 if name == "bfloat16" else np.dtype(name)
