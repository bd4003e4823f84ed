"""Products of a float32 or float64 matrix with float64 vectors, and a linear model's gradient."""

from typing import NamedTuple, Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family
from fastopt_kernels.interface.groups import Segments


class SparseRows(NamedTuple):
    """A matrix in compressed sparse row form. Rows may be empty."""

    values: Array
    columns: Array
    rows: Segments


class Products(Protocol):
    """Arrays are in C order and may be empty. Results are new arrays, summed in float64."""

    def dense_product(self, matrix: Array, x: Array) -> Array:
        """`matrix @ x`."""

    def dense_adjoint(self, matrix: Array, y: Array) -> Array:
        """`matrix.T @ y`."""

    def dense_sums(self, matrix: Array, by_column: bool) -> Array:
        """Two rows: the sum of each column, or else of each row, and its sum of squares."""

    def sparse_product(self, matrix: SparseRows, x: Array) -> Array:
        """`matrix @ x`."""

    def loss_slope(self, z: Array, b: Array, logistic: bool) -> Array:
        """f′(z): `-b * sigmoid(-b * z)` for the logistic loss, and `z - b` for the quadratic."""

    def dense_gradient(
        self, matrix: Array, x: Array, b: Array, logistic: bool
    ) -> tuple[Array, Array]:
        """`z = matrix @ x`, and `matrix.T @ loss_slope(z, b, logistic)`."""


PRODUCTS = Family[Products]("products")
