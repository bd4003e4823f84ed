"""Norms and projections over consecutive groups of a float64 vector's elements."""

import functools
from typing import Any, Protocol

import numpy as np

from fastopt_kernels.arrays import Array, namespace
from fastopt_kernels.interface import Family


class Segments:
    """Cuts a vector into consecutive runs: the groups of a penalty, or a sparse matrix's rows.

    Args:
        starts: On the host, where each run begins, and then where the last one ends.
        xp: NumPy or CuPy, for the device that will use them.
    """

    def __init__(self, starts: Array, xp: Any = np) -> None:
        self.count = len(starts) - 1
        self.elements = int(starts[-1])
        self.longest = int(np.diff(starts).max(initial=0))
        self.starts: Array = xp.asarray(np.asarray(starts, np.int64))

    @functools.cached_property
    def owners(self) -> Array:
        """The run that each element lies in. Only `generic` needs it."""
        xp = namespace(self.starts)
        return xp.searchsorted(self.starts, xp.arange(self.elements), side="right") - 1


class Groups(Protocol):
    """Vectors are in C order. No group is empty, but there may be none."""

    def group_norms(self, values: Array, groups: Segments) -> Array:
        """Each group's Euclidean norm, which overflows or vanishes only if it does not fit."""

    def dual_step(
        self, dual: Array, ascent: Array, step: float, groups: Segments, radii: Array
    ) -> Array:
        """`dual + step * ascent` as a new array, with each group pulled back into its ball."""


GROUPS = Family[Groups]("groups")
