"""How a block of A gets to a worker, and the settings under which it is used there."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fastopt._backend import backend_for, use_backend
from fastopt._intake import Call
from fastopt._workers.actors import is_dask_array
from fastopt.primal_dual import intake
from fastopt.primal_dual.context import Subset
from fastopt_kernels.arrays import device_module, to_host
from fastopt_kernels.cores import at_most_threads


@dataclass(frozen=True)
class Placement:
    """The user's settings, which a worker's process does not share.

    Attributes:
        generic: The user asked for the generic back end.
        on_device: The user's A was on a card, so the block, which came by the host, goes on one.
        threads: How many Dask gives this worker.
    """

    generic: bool
    on_device: bool
    threads: int

    @classmethod
    def like_here(cls, threads: int, on_device: bool) -> Self:
        return cls(backend_for(on_device=False) == "generic", on_device, threads)

    def adopted(self, block: Any) -> Any:
        """A copy, since an array from the network may be unaligned, which slows BLAS severely."""
        upload = self.on_device and not intake.is_sparse(block)
        return device_module().asarray(block) if upload else block.copy()

    @contextmanager
    def call(self, block: Any) -> Iterator[Call]:
        beside = device_module().empty(0) if self.on_device else intake.array_beside(block)
        with (
            use_backend("generic" if self.generic else "auto"),
            np.errstate(all="ignore"),
            at_most_threads(self.threads),
            Call(A=beside) as call,
        ):
            yield call


def block_of(A: Any, columns: Subset) -> Any:
    """These consecutive columns, ready to be sent. Any beyond A's last are left out."""
    first = columns.indices[0] if columns.indices.size else 0
    block = A[:, first : first + columns.indices.size]
    return block if is_dask_array(block) else to_host(block)
