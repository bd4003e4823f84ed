"""What a study returns."""

import os
from typing import Any

from fastopt.studies.estimate import Estimate, StudyFigures
from fastopt.studies.intervals import Curve, PartVariances
from fastopt.studies.report import export, plot, table
from fastopt_kernels.arrays import ieee_silently

# A pickled study names its records through this module.
__all__ = ["Curve", "Estimate", "PartVariances", "ReliabilityWarning", "Study"]


class ReliabilityWarning(RuntimeWarning):
    """The samples cannot support an interval or a test as well as it claims."""


class Study(StudyFigures):
    """Each estimator's `Estimate`, by name. It prints as a table, in a notebook too.

    Attributes:
        settings: The seed and all else that decided the numbers.
        warnings: What was issued as a `ReliabilityWarning`.
    """

    def __repr__(self) -> str:
        return table.as_text(self)

    def _repr_html_(self) -> str:
        return table.as_html(self)

    def to_csv(self, path: str | os.PathLike[str] | None = None, *, table: str = "summary") -> str:
        """Return a tidy table as CSV, and write it to `path` if one is given.

        Each row has an estimator, a quantity, its value, low and high, and the settings. Text that
        a spreadsheet would run as a formula gets a leading apostrophe.

        Args:
            path: The file to write.
            table: "summary", "components" (a row for each component of x), "leaves" or "curves".
        """
        return export.write(path, export.as_csv(self, table), mark_unicode=True)

    def to_json(self, path: str | os.PathLike[str] | None = None, *, table: str = "summary") -> str:
        """The rows of `to_csv` as a JSON list of objects. NaN and infinity become null."""
        return export.write(path, export.as_json(self, table))

    @ieee_silently
    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Draw the curves with their bands, or a study at one point as intervals.

        For a tree, each leaf's variance is drawn below. This needs the `plot` extra.

        Args:
            path: A file to save the picture in.

        Returns:
            The Matplotlib figure. It is not registered with pyplot.
        """
        figure = plot.draw(self)
        if path is not None:
            figure.savefig(path)
        return figure
