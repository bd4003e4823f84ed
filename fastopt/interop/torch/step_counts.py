"""The parameters' step counts, which PyTorch keeps as a tensor each and advances in place."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from fastopt import _checks
from fastopt._intake import on_host
from fastopt.interop.torch.groups import as_number

_FLOAT32_COUNTS_TO = 2**24


def new_count(label: str, steps: object = 0) -> torch.Tensor:
    """A step count in PyTorch's form, from a number or another tensor."""
    name = f"the step of {label}"
    count = int(_checks.number(name, as_number(name, steps), at_least=0))
    wide = count >= _FLOAT32_COUNTS_TO or torch.get_default_dtype() is torch.float64
    return torch.tensor(count, dtype=torch.float64 if wide else torch.float32, device="cpu")


class StepCounts:
    """Reads and advances many counts at once, for as long as they `are_in_place`.

    One PyTorch operation on each would cost more than the step of a small tensor. So a view is
    laid over the memory from the first count to the last, and only their places in it are touched.
    Most of it is not ours, or not even mapped, so it may only ever be indexed.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))
        self._memory: Any = None
        kinds = {(tensor.dtype, tensor.is_cpu) for tensor in tensors}
        if kinds in ({(torch.float32, True)}, {(torch.float64, True)}):
            addresses = np.array(self._addresses)
            first = on_host("step", tensors[int(addresses.argmin())]).reshape(1)
            self._places, misaligned = np.divmod(addresses - addresses.min(), first.itemsize)
            if not misaligned.any() and len(set(self._addresses)) == len(tensors):
                self._memory = as_strided(first, (self._places.max() + 1,), (first.itemsize,))

    def are_in_place(self) -> bool:
        return list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses

    def read(self) -> list[float]:
        if self._memory is None:
            return [float(tensor) for tensor in self._tensors]
        counts: list[float] = self._memory[self._places].tolist()
        return counts

    def advance(self, counts: list[float], moved: list[bool]) -> None:
        """Add one to the count of each parameter that moved. `counts` is what `read` gave."""
        if self._memory is None:
            for tensor in compress(self._tensors, moved):
                tensor.add_(1)
        else:
            self._memory[self._places if all(moved) else self._places[moved]] += 1
        if max(counts) + 1 >= _FLOAT32_COUNTS_TO:  # A count that stuck would repeat its rounding.
            for tensor in self._tensors:
                if tensor.dtype is torch.float32:
                    tensor.data = tensor.double()
