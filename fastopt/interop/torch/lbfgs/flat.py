"""An optimizer's parameters, and their gradients, end to end in flat vectors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import torch

from fastopt._intake import Call, as_tensor
from fastopt_kernels.arrays import Array


class FlatParameters:
    """Copies between tensors and NumPy or CuPy vectors. Use it with autograd off.

    A complex number counts as two real ones. The vectors are float64 if any tensor is.
    """

    def __init__(self, params: Sequence[torch.Tensor]) -> None:
        self._params = params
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

    @property
    def tensors(self) -> list[torch.Tensor]:
        """The parameters, as real tensors that share their memory. A closure may rebind that."""
        return [_real(param) for param in self._params]

    def call(self) -> Call:
        return Call(params=self._buffer)

    def values(self) -> Array:
        """The parameters, as a new vector."""
        with self.call() as call:
            return call.read("the parameters", _join(self.tensors, torch.empty_like(self._buffer)))

    def gradient(self) -> Array:
        """The gradients, with zeros for None. The next call overwrites them."""
        gradients = [
            torch.zeros_like(tensor) if param.grad is None else _real(param.grad.to_dense())
            for param, tensor in zip(self._params, self.tensors, strict=True)
        ]
        _join(gradients, self._buffer)
        return self._vector

    def frozen(self) -> list[slice]:
        """Where the parameters lie that neither require a gradient nor have been given one."""
        return [
            slice(end - size, end)
            for param, size, end in zip(
                self._params, self._sizes, accumulate(self._sizes), strict=True
            )
            if not param.requires_grad and (param.grad is None or not param.grad.any())
        ]

    def assign(self, vector: Array) -> None:
        parts = torch.split(as_tensor(vector), self._sizes)
        for tensor, part in zip(self.tensors, parts, strict=True):
            tensor.copy_(part.view_as(tensor))


def _join(tensors: Sequence[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors], out=out)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
