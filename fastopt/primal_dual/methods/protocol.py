"""What a method is, and the little that all of them share."""

from collections.abc import Iterator
from typing import Protocol

from fastopt import _checks
from fastopt.primal_dual.methods.problem import SaddleProblem
from fastopt_kernels.arrays import Array

Iterates = Iterator[tuple[Array, Array]]
"""An endless run of answers (x, y), with y in the dual's balls. None is changed afterwards."""


class PrimalDualMethod(Protocol):
    """An iteration with its options, which its constructor checks as far as it can."""

    def start(self, problem: SaddleProblem, x: Array, y: Array, horizon: int) -> Iterates:
        """Fix the step sizes, or refuse them, for a run of at most `horizon` steps from (x, y)."""


def extrapolate(current: Array, previous: Array, amount: float) -> Array:
    """current + amount·(current − previous)."""
    return current + amount * (current - previous) if amount else current


def blend(old: Array, new: Array, share: float) -> Array:
    """old + share·(new − old)."""
    return new if share == 1 else old + share * (new - old)


def positive_or_none(name: str, value: float | None) -> float | None:
    return None if value is None else _checks.number(name, value, above=0)
