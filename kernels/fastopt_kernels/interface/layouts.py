"""Bringing an input into the layout and dtype that the other kernels need."""

from typing import Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family


class Layouts(Protocol):
    def copy(self, source: Array, target: Array) -> None:
        """Copy between disjoint arrays of one shape, any strides, and float32 or float64.

        `generic` also takes a source of any real dtype, and a 16-bit target of the same dtype.
        """


LAYOUTS = Family[Layouts]("layouts")
