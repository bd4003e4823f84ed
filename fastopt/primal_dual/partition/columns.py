"""A's columns on Dask's workers, for the default method, which runs in the user's process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from fastopt._workers.actors import Actors
from fastopt._workers.errors import portable
from fastopt.primal_dual import intake
from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.newton.columns import ColumnMoments, Columns, LocalColumns
from fastopt.primal_dual.partition.layout import even_cuts
from fastopt.primal_dual.partition.placement import Placement, block_of
from fastopt_kernels.arrays import Array


class ColumnsQuery(NamedTuple):
    """A member of `LocalColumns` to read, or with arguments to call."""

    name: str
    arguments: tuple[Any, ...] | None = None


class ColumnsActor:
    """Keeps a block of columns on a worker, and answers requests about it."""

    def __init__(self, block: Any, columns: Subset, placement: Placement) -> None:
        self._block, self._placement = placement.adopted(block), placement
        self._subset = columns
        self._columns: LocalColumns | None = None

    def resume(self, request: ColumnsQuery) -> Any:
        """The answer, or the exception that was raised."""
        try:
            with self._placement.call(self._block) as call:
                if self._columns is None:
                    block, context = intake.read_matrix(call, self._block), Context.of(call)
                    self._columns = intake.columns_for(context, block, self._subset)
                member = getattr(self._columns, request.name)
                return member if request.arguments is None else member(*request.arguments)
        except Exception as error:
            return portable(error)


class RemoteColumns(Columns):
    """A product sends each worker its share of the vector, and joins or adds their answers."""

    def __init__(self, actors: Actors, n: int, cuts: Array) -> None:
        self._actors, self._cuts, self.centred = actors, cuts, False
        self.shape = n, int(cuts[-1])
        pieces = self._ask_all(ColumnsQuery("moments"))
        self.moments = ColumnMoments(*map(np.concatenate, zip(*pieces, strict=True)))
        self.stored = sum(self._ask_all(ColumnsQuery("stored")))
        self.sparse = self._ask_all(ColumnsQuery("sparse"))[0]

    def centre(self) -> None:
        self._ask_all(ColumnsQuery("centre", ()))
        self.centred = True

    def apply(self, x: Array) -> Array:
        shares = np.split(x, self._cuts[1:-1])
        return np.sum(self._ask([ColumnsQuery("apply", (share,)) for share in shares]), axis=0)

    def adjoint(self, v: Array) -> Array:
        return np.concatenate(self._ask_all(ColumnsQuery("adjoint", (v,))))

    def normal(self, x: Array, shift: float) -> tuple[Array, Array]:
        z = self.apply(x) + shift
        return z, self.adjoint(z)

    def take(self, rows: slice, columns: Array, as_given: bool = False) -> Any:
        from scipy.sparse import hstack

        distinct, places = np.unique(columns, return_inverse=True)
        shares = np.split(distinct, np.searchsorted(distinct, self._cuts[1:-1]))
        own = (share - first for share, first in zip(shares, self._cuts[:-1], strict=True))
        pieces = self._ask([ColumnsQuery("take", (rows, share, as_given)) for share in own])
        return (hstack(pieces, format="csr") if self.sparse else np.hstack(pieces))[:, places]

    def _ask_all(self, request: ColumnsQuery) -> list[Any]:
        return self._ask([request] * (len(self._cuts) - 1))

    def _ask(self, requests: list[ColumnsQuery]) -> list[Any]:
        answers = self._actors.resume(requests)
        for answer in answers:
            if isinstance(answer, BaseException):
                raise answer
        return answers


@contextmanager
def remote_columns(client: Any, A: Any, *, on_device: bool) -> Iterator[Columns]:
    """Keep a block of A on each worker, or a column on each if there are more workers."""
    actors, (n, p) = Actors(client, ColumnsActor), A.shape
    cuts = even_cuts(p, min(p, len(actors.threads)))
    try:
        for k, (address, threads) in enumerate(list(actors.threads.items())[:p]):
            columns = Subset(p, np.arange(cuts[k], cuts[k + 1]))
            placement = Placement.like_here(threads, on_device)
            actors.place(address, block_of(A, columns), columns, placement)
        yield RemoteColumns(actors, n, cuts)
    finally:
        actors.close()
