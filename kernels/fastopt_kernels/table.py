"""The table of addresses through which one kernel call reaches many tensors."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fastopt_kernels.arrays import Array, address
from fastopt_kernels.dtypes import DType

Integers: TypeAlias = NDArray[np.int64]


class Column(Sequence[Array]):
    """Arrays of one dtype, whose sizes and addresses are known already.

    A fused kernel needs no more, and viewing a PyTorch tensor costs as much as stepping a small
    one. So an array is only made, by `array_at`, when it is asked for.
    """

    def __init__(
        self, array_at: Callable[[int], Array], dtype: DType, sizes: Integers, addresses: Integers
    ) -> None:
        self._array_at = array_at
        self.dtype = dtype
        self.sizes = sizes
        self.addresses = addresses

    @staticmethod
    def of(arrays: Sequence[Array]) -> Column:
        if isinstance(arrays, Column):
            return arrays
        sizes = np.array([array.size for array in arrays], np.int64)
        addresses = np.array(list(map(address, arrays)), np.int64)
        return Column(arrays.__getitem__, arrays[0].dtype, sizes, addresses)

    def take(self, positions: list[int]) -> Column:
        """Those at some of the positions, which must be in rising order."""
        if len(positions) == len(self):
            return self
        return Column(
            lambda i: self[positions[i]],
            self.dtype,
            self.sizes[positions],
            self.addresses[positions],
        )

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Array]:
        return map(self._array_at, range(len(self.sizes)))

    def __getitem__(self, position: Any) -> Array:
        return self._array_at(position)


def dtype_of(arrays: Sequence[Array]) -> DType:
    """The dtype that these share, without making an array of a `Column`."""
    return arrays.dtype if isinstance(arrays, Column) else arrays[0].dtype


def address_table(*roles: Sequence[Array]) -> Integers:
    """Describe dense tensors as one long array, with the tensors laid end to end.

    Args:
        roles: For each role (gradient, parameter, ...), every tensor's array in that role.

    Returns:
        A host array with a column for each tensor. Row 0 is where the tensor ends in the long
        array, and row 1 + r is the address of its array in role r.
    """
    columns = [Column.of(arrays) for arrays in roles]
    ends = np.add.accumulate(columns[0].sizes)  # Quicker than `cumsum` on a few.
    return np.array([ends, *(column.addresses for column in columns)])
