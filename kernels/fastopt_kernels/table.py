"""The table of addresses through which one kernel call reaches many tensors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from fastopt_kernels.arrays import Array, address


def address_table(*columns: Sequence[Array]) -> NDArray[np.int64]:
    """Describe dense tensors as one long array, with the tensors laid end to end.

    Args:
        columns: For each role (gradient, parameter, ...), every tensor's array in that role.

    Returns:
        A host array with a column for each tensor. Row 0 is where the tensor ends in the long
        array, and row 1 + r is the address of its array in role r.
    """
    entries = list(accumulate([array.size for array in columns[0]]))
    for column in columns:
        entries += map(address, column)
    return np.array(entries, np.int64).reshape(1 + len(columns), -1)
