"""Linear maps, which take and give float64 vectors and never change their argument."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from fastopt.primal_dual.losses import Loss
from fastopt.primal_dual.site import Share, Site
from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.groups import Segments
from fastopt_kernels.interface.products import SparseRows

ElementMask = Callable[[Array], Array]
"""Gives a factor for each element of a matrix, from its flat index in the whole matrix."""


class Operator(Protocol):
    """A matrix M, or this site's part of one.

    Attributes:
        rows: The part of Mx that is held here.
        columns: The part of x that is held here.
    """

    site: Site
    rows: Share
    columns: Share

    def apply(self, x: Array) -> Array:
        """Mx."""

    def adjoint(self, y: Array) -> Array:
        """Mᵀy."""

    def thinned(self, mask: ElementMask) -> Operator:
        """M with each stored element multiplied by its factor."""

    def pull_back(self, x: Array, loss: Loss) -> tuple[Array, Array]:
        """Mx and Mᵀf′(Mx)."""
        z = self.apply(x)
        return z, self.adjoint(self.site.products.loss_slope(z, loss.b, loss.logistic))


class Design(Operator, Protocol):
    """An operator whose rows are samples."""

    def thinned(self, mask: ElementMask) -> Design: ...

    def take_rows(self, kept: Array) -> Design:
        """The rows with these host indices."""


@dataclass
class Dense(Design):
    """An array in C or Fortran order, which is used as it lies."""

    site: Site
    array: Array
    rows: Share
    columns: Share

    def apply(self, x: Array) -> Array:
        if self.array.flags.c_contiguous:
            return self.site.products.dense_product(self.array, x)
        return self.site.products.dense_adjoint(self.array.T, x)

    def adjoint(self, y: Array) -> Array:
        if self.array.flags.c_contiguous:
            return self.site.products.dense_adjoint(self.array, y)
        return self.site.products.dense_product(self.array.T, y)

    def pull_back(self, x: Array, loss: Loss) -> tuple[Array, Array]:
        if self.array.flags.c_contiguous:
            return self.site.products.dense_gradient(self.array, x, loss.b, loss.logistic)
        return super().pull_back(x, loss)

    def thinned(self, mask: ElementMask) -> Self:
        factors = mask(self.rows.indices[:, None] * self.columns.total + self.columns.indices)
        xp = self.site.xp
        return replace(self, array=xp.ascontiguousarray(self.array * xp.asarray(factors)))

    def take_rows(self, kept: Array) -> Self:
        xp = self.site.xp
        array = xp.ascontiguousarray(self.array[xp.asarray(kept)])
        return replace(self, array=array, rows=Share(self.rows.total, kept))


@dataclass
class Sparse(Design):
    """A SciPy CSR array. Its transpose is stored too, so that neither product needs atomics."""

    site: Site
    matrix: Any
    rows: Share
    columns: Share

    def apply(self, x: Array) -> Array:
        return self.site.products.sparse_product(self._by_rows, x)

    def adjoint(self, y: Array) -> Array:
        return self.site.products.sparse_product(self._by_columns, y)

    def thinned(self, mask: ElementMask) -> Self:
        matrix = self.matrix
        rows = np.repeat(self.rows.indices, np.diff(matrix.indptr))
        factors = mask(rows * self.columns.total + self.columns.indices[matrix.indices])
        parts = (matrix.data * factors, matrix.indices, matrix.indptr)
        return replace(self, matrix=type(matrix)(parts, shape=matrix.shape))

    def take_rows(self, kept: Array) -> Self:
        return replace(self, matrix=self.matrix[kept], rows=Share(self.rows.total, kept))

    @functools.cached_property
    def _by_rows(self) -> SparseRows:
        return self._upload(self.matrix)

    @functools.cached_property
    def _by_columns(self) -> SparseRows:
        return self._upload(self.matrix.tocsc())

    def _upload(self, compressed: Any) -> SparseRows:
        xp = self.site.xp
        # Narrow indices, where they are safe, leave a quarter fewer bytes to read.
        index_type = np.int32 if max(compressed.shape) < 2**31 else np.int64
        return SparseRows(
            xp.asarray(np.ascontiguousarray(compressed.data)),
            xp.asarray(np.ascontiguousarray(compressed.indices, index_type)),
            Segments(compressed.indptr, xp),
        )


class Identity(Operator):
    def __init__(self, site: Site, share: Share) -> None:
        self.site = site
        self.rows = self.columns = share

    def apply(self, x: Array) -> Array:
        return x

    def adjoint(self, y: Array) -> Array:
        return y

    def thinned(self, mask: ElementMask) -> Operator:
        from scipy.sparse import eye_array

        ones = eye_array(len(self.rows.indices), format="csr")
        return Sparse(self.site, ones, self.rows, self.columns).thinned(mask)


class Latent(Design):
    """ACᵀ, never formed: the design as the latent group lasso's unknowns see it."""

    def __init__(self, design: Design, selector: Operator) -> None:
        self.design, self.selector = design, selector
        self.site, self.rows, self.columns = design.site, design.rows, selector.rows

    def apply(self, x: Array) -> Array:
        return self.design.apply(self.selector.adjoint(x))

    def adjoint(self, y: Array) -> Array:
        return self.selector.apply(self.design.adjoint(y))

    def pull_back(self, x: Array, loss: Loss) -> tuple[Array, Array]:
        z, gradient = self.design.pull_back(self.selector.adjoint(x), loss)
        return z, self.selector.apply(gradient)

    def thinned(self, mask: ElementMask) -> Latent:
        return Latent(self.design.thinned(mask), self.selector)

    def take_rows(self, kept: Array) -> Latent:
        return Latent(self.design.take_rows(kept), self.selector)
