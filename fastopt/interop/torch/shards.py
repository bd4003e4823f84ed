"""Parameters that are spread over processes as `DTensor`s, as FSDP2 and tensor parallelism do."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch


def is_distributed(tensor: object) -> bool:
    """Whether this is a `DTensor`. Asking does not import that slow module."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


@torch.no_grad()  # Otherwise `to_local` makes a new tensor each time.
def local_parts(tensors: Sequence[Any]) -> list[Any]:
    """This process's part of each tensor, which for an ordinary one is all of it."""
    return [tensor.to_local() if is_distributed(tensor) else tensor for tensor in tensors]


class Shards:
    """How each of some parameters is spread. An ordinary one is taken to be the same everywhere."""

    def __init__(self, params: Sequence[Any], labels: Sequence[str]) -> None:
        self._params, self._labels = params, labels
        self._alike: dict[tuple[Any, tuple[bool, ...]], list[int]] = {}
        for index, param in enumerate(params):
            placements = param.placements if is_distributed(param) else ()
            if any(placement.is_partial() for placement in placements):
                raise ValueError(
                    f"{labels[index]} has placements {placements}; it must be sharded or replicated"
                )
            split = tuple(not placement.is_replicate() for placement in placements)
            key = (param.device_mesh, split) if any(split) else (None, ())
            self._alike.setdefault(key, []).append(index)

    @torch.no_grad()
    def local_gradients(self, grads: Sequence[Any]) -> list[Any]:
        """The parts that match the local parameters. A partial sum is first completed."""
        placed = list(grads)
        for index, (param, grad) in enumerate(zip(self._params, grads, strict=True)):
            if grad is not None and is_distributed(grad) != is_distributed(param):
                raise TypeError(f"{self._labels[index]} and its gradient must both be DTensors")
            if is_distributed(grad) and grad.placements != param.placements:
                placed[index] = grad.redistribute(param.device_mesh, param.placements)
        # The result of a collective may still be on its way.
        return [part.wait() if hasattr(part, "wait") else part for part in local_parts(placed)]

    def gather(self, measure: Callable[[list[int]], Sequence[float]]) -> list[list[float]]:
        """Measure every shard once, however many copies it has. All processes get the same rows.

        Args:
            measure: Gives a row of numbers for the local parts of the parameters at some indices.
        """
        from torch.distributed.tensor import DTensor, Replicate, Shard

        rows = []
        for (mesh, split), indices in self._alike.items():
            row = list(measure(indices))
            if mesh is None:
                rows.append(row)
            else:
                ours = torch.tensor([row], dtype=torch.float64, device=mesh.device_type)
                placements = [Shard(0) if is_split else Replicate() for is_split in split]
                rows += DTensor.from_local(ours, mesh, placements).full_tensor().tolist()
        return rows
