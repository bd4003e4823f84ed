"""Running moments of a stream of gradient samples."""

from typing import Protocol

from fastopt_kernels.arrays import Array
from fastopt_kernels.interface import Family

COLUMN_SUMS, ROW_SUMS = 3, 5


class RowSums:
    """Sums along k rows, on the host. m is the mean of all rows so far, and cᵢ is row i less m.

    Args:
        by_leaf: For each leaf, the three numbers and then the five sums along rows, each for all
            k rows, in the order listed here.

    Attributes:
        variance: The columns' variances, summed. NaN if there has been only one row.
        mean_square: ‖m‖².
        error_square: ‖m − target‖².
    """

    def __init__(self, by_leaf: Array) -> None:
        self.by_leaf = by_leaf
        self._whole = by_leaf[0] if len(by_leaf) == 1 else by_leaf.sum(axis=0)
        self.variance, self.mean_square, self.error_square = self._whole[:COLUMN_SUMS].tolist()

    @property
    def squares(self) -> Array:
        """‖row i‖²."""
        return self._whole[self._place(0)]

    @property
    def spreads(self) -> Array:
        """‖cᵢ‖²."""
        return self._whole[self._place(1)]

    @property
    def lagged(self) -> Array:
        """⟨cᵢ, cᵢ₋₁⟩, where the first row follows the last."""
        return self._whole[self._place(2)]

    @property
    def along_mean(self) -> Array:
        """⟨cᵢ, m⟩."""
        return self._whole[self._place(3)]

    @property
    def along_error(self) -> Array:
        """⟨cᵢ, m − target⟩."""
        return self._whole[self._place(4)]

    @property
    def leaf_spreads(self) -> Array:
        """`spreads` within each leaf, of shape (leaves, k)."""
        return self.by_leaf[:, self._place(1)]

    def _place(self, index: int) -> slice:
        k = (len(self._whole) - COLUMN_SUMS) // ROW_SUMS
        return slice(COLUMN_SUMS + index * k, COLUMN_SUMS + (index + 1) * k)


class Accumulation(Protocol):
    def accumulate(
        self,
        rows: Array,
        first: int,
        count: int,
        table: Array,
        changes: Array,
        target: Array,
        edges: tuple[int, ...],
    ) -> Array:
        """Add `rows[first:]` to each column's power sums, and then measure all the rows.

        Args:
            rows: (k, n), in C order, with k > `first` and n >= 1.
            count: How many rows the table holds already.
            table: (5, n) float64: an origin, then Σ(value − origin)ᵖ for p from 1 to 4. If `count`
                is 0 it is only written, with the new rows' mean as the origin.
            changes: (n,) float32. It gains the number of new rows that differ from the new row
                before them, or for a lone row from zero.
            target: (n,) float64. It may be a row of the table.
            edges: Where the leaves begin, and then n.

        Returns:
            The float64 host array that `RowSums` reads.
        """


MOMENTS = Family[Accumulation]("moments")
