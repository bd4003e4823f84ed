"""K-BFGS's settings."""

from typing import Any, NamedTuple

import numpy as np

from fastopt import _checks
from fastopt.quasi_newton.settings import float_dtype


class FixedSettings(NamedTuple):
    """The settings that give the state its form and meaning, and so are fixed for a run."""

    memory: int | None
    input_memory: int | None
    full_batch: bool
    dtype: np.dtype[Any]

    def saved(self) -> dict[str, Any]:
        return {
            "memory": self.memory,
            "input_memory": self.input_memory,
            "full_batch": self.full_batch,
            "dtype": self.dtype.name,
        }


class Rates(NamedTuple):
    """The settings that may differ from step to step."""

    lr: float
    damping: float
    weight_decay: float


def checked_settings(memory: Any, input_memory: Any, full_batch: Any, dtype: Any) -> FixedSettings:
    return FixedSettings(
        None if memory is None else _checks.count("memory", memory),
        None if input_memory is None else _checks.count("input_memory", input_memory),
        _checks.flag("full_batch", full_batch),
        np.dtype(float_dtype("dtype", dtype)),
    )


def checked_rates(lr: Any, damping: Any, weight_decay: Any) -> Rates:
    return Rates(
        _checks.number("lr", lr, at_least=0),
        _checks.number("damping", damping, above=0, at_most=1),
        _checks.number("weight_decay", weight_decay, at_least=0),
    )
