"""The parameters' step counts, which PyTorch keeps as a tensor each and advances in place."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided

from fastopt import _checks
from fastopt._intake import on_host

_FLOAT32_COUNTS_TO = 2**24


def new_count(label: str, steps: object = 0) -> torch.Tensor:
    """A step count in PyTorch's form, from a number or another tensor."""
    count = int(_checks.number(f"the step of {label}", as_number(steps), at_least=0))
    wide = count >= _FLOAT32_COUNTS_TO or torch.get_default_dtype() is torch.float64
    return torch.tensor(count, dtype=torch.float64 if wide else torch.float32, device="cpu")


def as_number(value: object) -> object:
    """A tensor of one element, whatever its shape, as a Python number. Anything else as it is."""
    return value.item() if isinstance(value, torch.Tensor) and value.numel() == 1 else value


class StepCounts:
    """Reads and advances many counts at once, for as long as they `are_in_place`.

    One PyTorch operation on each would cost more than the step of a small tensor. So a view is
    laid over the memory from the first count to the last, and only their places in it are touched.
    """

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._tensors = tensors
        self._addresses = list(map(torch.Tensor.data_ptr, tensors))
        self._memory: Any = None
        kinds = {(tensor.dtype, tensor.is_cpu) for tensor in tensors}
        if kinds in ({(torch.float32, True)}, {(torch.float64, True)}):
            addresses = np.array(self._addresses)
            first = on_host("step", tensors[int(addresses.argmin())]).reshape(1)
            places, misaligned = np.divmod(addresses - addresses.min(), first.itemsize)
            self._places: list[int] = places.tolist()
            if not misaligned.any():
                self._memory = as_strided(first, (places.max() + 1,), (first.itemsize,)).data

    def are_in_place(self) -> bool:
        return list(map(torch.Tensor.data_ptr, self._tensors)) == self._addresses

    def read(self) -> list[float]:
        if self._memory is None:
            return [float(tensor) for tensor in self._tensors]
        memory = self._memory
        return [memory[place] for place in self._places]

    def advance(self, counts: list[float], moved: Iterable[bool]) -> None:
        """Add one to the count of each parameter that moved. `counts` is what `read` gave."""
        if (memory := self._memory) is None:
            for tensor in compress(self._tensors, moved):
                tensor.add_(1)
        else:
            for place in compress(self._places, moved):
                memory[place] += 1
        if max(counts) + 1 >= _FLOAT32_COUNTS_TO:  # A count that stuck would repeat its rounding.
            for tensor in self._tensors:
                if tensor.dtype is torch.float32:
                    tensor.data = tensor.double()
