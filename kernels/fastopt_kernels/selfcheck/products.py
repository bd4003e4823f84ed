"""Cases for the products, in which only the matrix has the dtype that is being checked."""

import numpy as np

from fastopt_kernels.interface.groups import Segments
from fastopt_kernels.interface.products import Products, SparseRows
from fastopt_kernels.selfcheck import Inputs, case
from fastopt_kernels.selfcheck.groups import wide_normal


@case(moves="n·p")
def dense_product(kernels: Products, make: Inputs) -> object:
    return kernels.dense_product(make.normal(7, 45), wide_normal(make, 45))


@case(moves="n·p")
def dense_adjoint(kernels: Products, make: Inputs) -> object:
    return kernels.dense_adjoint(make.normal(101, 9), wide_normal(make, 101))


@case(moves="2n·p")
def dense_gradient(kernels: Products, make: Inputs) -> object:
    labels = make.array(make.rng.choice([-1, 1], 13), "float64")
    return kernels.dense_gradient(make.normal(13, 10), wide_normal(make, 10), labels, True)


@case(moves="n·p")
def dense_column_sums(kernels: Products, make: Inputs) -> object:
    return kernels.dense_sums(make.normal(101, 9), True)


@case(moves="n·p")
def dense_row_sums(kernels: Products, make: Inputs) -> object:
    return kernels.dense_sums(make.normal(7, 45), False)


@case(moves="3·stored")
def sparse_product(kernels: Products, make: Inputs) -> object:
    rows = Segments(np.cumsum([0, 0, 40, 1, 0, 17]), make.xp)
    columns = make.array(make.rng.integers(0, 50, rows.elements), "int32")
    matrix = SparseRows(make.normal(rows.elements), columns, rows)
    return kernels.sparse_product(matrix, wide_normal(make, 50))


@case(moves="3n")
def loss_slope(kernels: Products, make: Inputs) -> object:
    return kernels.loss_slope(wide_normal(make, 300), wide_normal(make, 300), False)
