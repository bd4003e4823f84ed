"""Linear maps, which take and give float64 vectors and never change their argument."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.losses import Loss
from fastopt_kernels.arrays import Array, to_host
from fastopt_kernels.interface.groups import Segments
from fastopt_kernels.interface.products import SparseRows

ElementMask = Callable[[Array], Array]
"""Gives a factor for each element of a matrix, from its flat index in the whole matrix."""


class Evaluation(NamedTuple):
    """Mx, and the gradient Mᵀf′(Mx) of a loss f."""

    product: Array
    gradient: Array


class Operator(Protocol):
    """A matrix M, or this worker's part of one.

    Attributes:
        rows: The part of Mx that is held here.
        columns: The part of x that is held here.
    """

    context: Context
    rows: Subset
    columns: Subset

    def apply(self, x: Array) -> Array:
        """Mx."""

    def adjoint(self, y: Array) -> Array:
        """Mᵀy."""

    def thinned(self, mask: ElementMask) -> Operator:
        """M with each stored element multiplied by its factor."""

    def evaluate(self, x: Array, loss: Loss) -> Evaluation:
        z = self.apply(x)
        slope = self.context.products.loss_slope(z, loss.b, loss.logistic)
        return Evaluation(z, self.adjoint(slope))


class Design(Operator, Protocol):
    """An operator whose rows are samples."""

    def thinned(self, mask: ElementMask) -> Design: ...

    def take_rows(self, kept: Array) -> Design:
        """The rows with these host indices."""


@dataclass
class DenseMatrix(Design):
    """An array in C or Fortran order, which is used as it lies."""

    context: Context
    array: Array
    rows: Subset
    columns: Subset

    def apply(self, x: Array) -> Array:
        if self.array.flags.c_contiguous:
            return self.context.products.dense_product(self.array, x)
        return self.context.products.dense_adjoint(self.array.T, x)

    def adjoint(self, y: Array) -> Array:
        if self.array.flags.c_contiguous:
            return self.context.products.dense_adjoint(self.array, y)
        return self.context.products.dense_product(self.array.T, y)

    def evaluate(self, x: Array, loss: Loss) -> Evaluation:
        if self.array.flags.c_contiguous:
            fused = self.context.products.dense_gradient
            return Evaluation(*fused(self.array, x, loss.b, loss.logistic))
        return super().evaluate(x, loss)

    def column_sums(self) -> tuple[Array, Array]:
        """Each column's sum and its sum of squares, on the host."""
        in_c_order = self.array.flags.c_contiguous
        sums = self.context.products.dense_sums(
            self.array if in_c_order else self.array.T, in_c_order
        )
        plain, squares = to_host(sums)
        return plain, squares

    def thinned(self, mask: ElementMask) -> Self:
        factors = mask(self.rows.indices[:, None] * self.columns.total + self.columns.indices)
        xp = self.context.xp
        return replace(self, array=xp.ascontiguousarray(self.array * xp.asarray(factors)))

    def take_rows(self, kept: Array) -> Self:
        xp = self.context.xp
        array = xp.ascontiguousarray(self.array[xp.asarray(kept)])
        return replace(self, array=array, rows=Subset(self.rows.total, kept))


@dataclass
class SparseMatrix(Design):
    """A SciPy CSR array. Its transpose is stored too, so that neither product needs atomics."""

    context: Context
    matrix: Any
    rows: Subset
    columns: Subset

    def apply(self, x: Array) -> Array:
        return self.context.products.sparse_product(self._by_rows, x)

    def adjoint(self, y: Array) -> Array:
        return self.context.products.sparse_product(self._by_columns, y)

    def column_sums(self) -> tuple[Array, Array]:
        """Each column's sum and its sum of squares, on the host."""
        places, values, p = self.matrix.indices, self.matrix.data, self.matrix.shape[1]
        return sum_at(places, values, p), sum_at(places, np.square(values, dtype="float64"), p)

    def thinned(self, mask: ElementMask) -> Self:
        matrix = self.matrix
        rows = np.repeat(self.rows.indices, np.diff(matrix.indptr))
        factors = mask(rows * self.columns.total + self.columns.indices[matrix.indices])
        parts = (matrix.data * factors, matrix.indices, matrix.indptr)
        return replace(self, matrix=type(matrix)(parts, shape=matrix.shape))

    def take_rows(self, kept: Array) -> Self:
        return replace(self, matrix=self.matrix[kept], rows=Subset(self.rows.total, kept))

    @functools.cached_property
    def _by_rows(self) -> SparseRows:
        return self._upload(self.matrix)

    @functools.cached_property
    def _by_columns(self) -> SparseRows:
        return self._upload(self.matrix.tocsc())

    def _upload(self, compressed: Any) -> SparseRows:
        xp = self.context.xp
        # Narrow indices, where they are safe, leave a quarter fewer bytes to read.
        index_type = np.int32 if max(compressed.shape) < 2**31 else np.int64
        return SparseRows(
            xp.asarray(np.ascontiguousarray(compressed.data)),
            xp.asarray(np.ascontiguousarray(compressed.indices, index_type)),
            Segments(compressed.indptr, xp),
        )


class Identity(Operator):
    def __init__(self, context: Context, subset: Subset) -> None:
        self.context = context
        self.rows = self.columns = subset

    def apply(self, x: Array) -> Array:
        return x

    def adjoint(self, y: Array) -> Array:
        return y

    def thinned(self, mask: ElementMask) -> Operator:
        from scipy.sparse import eye_array

        ones = eye_array(len(self.rows.indices), format="csr")
        return SparseMatrix(self.context, ones, self.rows, self.columns).thinned(mask)


class Latent(Design):
    """ACᵀ, never formed: the design as the latent group lasso's unknowns see it."""

    def __init__(self, design: Design, selector: Operator) -> None:
        self.design, self.selector = design, selector
        self.context, self.rows, self.columns = design.context, design.rows, selector.rows

    def apply(self, x: Array) -> Array:
        return self.design.apply(self.selector.adjoint(x))

    def adjoint(self, y: Array) -> Array:
        return self.selector.apply(self.design.adjoint(y))

    def evaluate(self, x: Array, loss: Loss) -> Evaluation:
        z, gradient = self.design.evaluate(self.selector.adjoint(x), loss)
        return Evaluation(z, self.selector.apply(gradient))

    def thinned(self, mask: ElementMask) -> Latent:
        return Latent(self.design.thinned(mask), self.selector)

    def take_rows(self, kept: Array) -> Latent:
        return Latent(self.design.take_rows(kept), self.selector)


class WithIntercept(Design):
    """Some columns of A, and after them the column of ones."""

    def __init__(self, design: Design, columns: Subset) -> None:
        self.design, self.columns = design, columns
        self.context, self.rows = design.context, design.rows

    def apply(self, x: Array) -> Array:
        return self.design.apply(x[:-1]) + x[-1]

    def adjoint(self, y: Array) -> Array:
        return self.context.xp.concatenate([self.design.adjoint(y), y.sum(keepdims=True)])

    def thinned(self, mask: ElementMask) -> WithIntercept:
        return WithIntercept(self.design.thinned(mask), self.columns)

    def take_rows(self, kept: Array) -> WithIntercept:
        return WithIntercept(self.design.take_rows(kept), self.columns)


def sum_at(places: Array, values: Array, size: int) -> Array:
    """A host vector of this size, in which each value is added at its place."""
    return np.bincount(places, values, size) if places.size else np.zeros(size)
