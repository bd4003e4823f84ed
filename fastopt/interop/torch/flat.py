"""An optimizer's parameters, and their gradients, end to end in flat vectors."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fastopt._intake import Call, as_tensor
from fastopt_kernels.arrays import Array


class FlatParameters:
    """Copies between tensors and NumPy or CuPy vectors. Use it with autograd off.

    A complex number counts as two real ones. The vectors are float64 if any tensor is.

    Attributes:
        tensors: The parameters, as real tensors that share their memory.
    """

    def __init__(self, params: Sequence[torch.Tensor]) -> None:
        self._params = params
        self.tensors = [_real(param) for param in params]
        device = self.tensors[0].device
        for index, tensor in enumerate(self.tensors):
            if tensor.dtype not in (torch.float32, torch.float64):
                raise TypeError(
                    f"parameter {index} has dtype {tensor.dtype}; L-BFGS needs float32 or float64"
                )
            if tensor.device != device:
                raise ValueError(
                    f"parameter {index} is on {tensor.device}, but parameter 0 is on {device}; "
                    "they must be on one device"
                )
        self._sizes = [tensor.numel() for tensor in self.tensors]
        if not sum(self._sizes):
            raise ValueError("the parameters are empty; they must have at least one element")
        dtype = max((tensor.dtype for tensor in self.tensors), key=lambda each: each.itemsize)
        self._buffer = torch.empty(sum(self._sizes), dtype=dtype, device=device)
        with self.call() as call:
            self._vector = call.read("the parameters", self._buffer)

    def call(self) -> Call:
        return Call(params=self._buffer)

    def values(self) -> Array:
        """The parameters, as a new vector."""
        return self._gather(self.tensors).copy()

    def gradient(self) -> Array:
        """The gradients, with zeros for None. The next call, or `values`, overwrites them."""
        return self._gather(
            [
                torch.zeros_like(tensor) if param.grad is None else _real(param.grad.to_dense())
                for param, tensor in zip(self._params, self.tensors, strict=True)
            ]
        )

    def assign(self, vector: Array) -> None:
        parts = torch.split(as_tensor(vector), self._sizes)
        for tensor, part in zip(self.tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))

    def _gather(self, tensors: Sequence[torch.Tensor]) -> Array:
        torch.cat([tensor.reshape(-1) for tensor in tensors], out=self._buffer)
        return self._vector


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
