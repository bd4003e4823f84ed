"""Linear maps, which take and give float64 vectors and never change their argument."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.losses import Loss
from fastopt_kernels.arrays import Array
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
