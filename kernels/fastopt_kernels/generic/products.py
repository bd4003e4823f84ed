"""Products of a matrix with float64 vectors, and a linear model's gradient."""

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.generic.groups import segment_sums
from fastopt_kernels.interface.products import SparseRows

_WIDENED_AT_ONCE = 1 << 22  # `@` copies a float32 matrix to float64, so it gets a band at a time.
_SQUARED_AT_ONCE = 1 << 20


@ieee_silently
def dense_product(matrix: Array, x: Array) -> Array:
    return namespace(x).concatenate([matrix[band] @ x for band in _bands(matrix)])


@ieee_silently
def dense_adjoint(matrix: Array, y: Array) -> Array:
    return sum(y[band] @ matrix[band] for band in _bands(matrix))


@ieee_silently
def dense_sums(matrix: Array, by_column: bool) -> Array:
    xp, axis = namespace(matrix), 0 if by_column else 1
    pieces: list[Array] = []
    rows = max(1, _SQUARED_AT_ONCE // max(1, matrix.shape[1]))
    for start in range(0, max(1, len(matrix)), rows):
        band = matrix[start : start + rows].astype("float64", copy=False)
        sums = xp.stack([band.sum(axis=axis), (band * band).sum(axis=axis)])
        pieces = [sum(pieces, sums)] if by_column else [*pieces, sums]
    return xp.concatenate(pieces, axis=1)


@ieee_silently
def sparse_product(matrix: SparseRows, x: Array) -> Array:
    return segment_sums(matrix.values * x[matrix.columns], matrix.rows)


@ieee_silently
def loss_slope(z: Array, b: Array, logistic: bool) -> Array:
    return -b / (1 + namespace(z).exp(b * z)) if logistic else z - b


def dense_gradient(matrix: Array, x: Array, b: Array, logistic: bool) -> tuple[Array, Array]:
    z = dense_product(matrix, x)
    return z, dense_adjoint(matrix, loss_slope(z, b, logistic))


def _bands(matrix: Array) -> list[slice]:
    if matrix.itemsize == 8 or matrix.size == 0:
        return [slice(None)]
    rows = max(1, _WIDENED_AT_ONCE // matrix.shape[1])
    return [slice(start, start + rows) for start in range(0, len(matrix), rows)]
