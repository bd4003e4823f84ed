"""A study as tidy CSV or JSON: one figure to a row, with the settings on every row."""

import csv
import io
import json
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastopt import _checks
from fastopt._intake import Tree
from fastopt.studies.arrays import host_copy
from fastopt.studies.estimate import Estimate, StudyFigures

Row = tuple[Any, ...]

_INTERVALS = (
    "objective",
    "mean_variance",
    "norm_variance",
    "mean_variance_ratio",
    "norm_variance_ratio",
    "step_variance",
    "step_variance_ratio",
    "noise_scale",
    "relative_bias",
    "squared_bias",
)
_NUMBERS = (
    "signal_to_noise",
    "effective_samples",
    "seconds_per_sample",
    "variance_times_seconds",
    "bias_p_value",
)
_FORMULA_STARTS = ("=", "+", "-", "@")


def as_csv(study: StudyFigures, table: str) -> str:
    columns, rows = _tidy(study, table)
    text = io.StringIO()
    # With this line ending, and no other, a carriage return inside a name is always quoted.
    writer = csv.writer(text, lineterminator="\r\n")
    writer.writerow(columns)
    writer.writerows([_csv_cell(cell) for cell in row] for row in rows)
    return text.getvalue()


def as_json(study: StudyFigures, table: str) -> str:
    columns, rows = _tidy(study, table)
    lines = [json.dumps(dict(zip(columns, map(_json_cell, row), strict=True))) for row in rows]
    return "[\n" + ",\n".join(lines) + "\n]\n"


def write(path: str | os.PathLike[str] | None, text: str, *, mark_unicode: bool = False) -> str:
    """Save as UTF-8. Spreadsheets only recognise that by a byte-order mark, which pandas skips."""
    if path is not None:
        encoding = "utf-8-sig" if mark_unicode and not text.isascii() else "utf-8"
        Path(path).write_text(text, encoding=encoding, newline="")
    return text


def _summary_rows(estimate: Estimate) -> Iterator[Row]:
    for quantity in _INTERVALS:
        if (interval := getattr(estimate, quantity)) is not None:
            yield (quantity, None, *interval)
    if (error := estimate.mean_squared_error(1)) is not None:
        yield ("mean_squared_error", None, *error)
    for quantity in _NUMBERS:
        yield (quantity, None, getattr(estimate, quantity), None, None)
    # Their own names, so that pivoting on (estimator, quantity) never mixes a part with the whole.
    for part, variances in estimate.parts.items():
        for quantity, interval in variances._asdict().items():
            yield (f"part_{quantity}", part, *interval)


def _component_rows(estimate: Estimate) -> Iterator[Row]:
    """A tree's rows name their leaf too, and count the components within it."""
    for quantity in ("mean", "variance", "bias"):
        if (values := getattr(estimate, quantity)) is not None:
            tree = Tree(quantity, values)
            for name, leaf in zip(tree.names, tree.leaves(quantity, values), strict=True):
                start = (quantity, name) if estimate.leaves else (quantity,)
                for component, value in enumerate(host_copy(quantity, leaf).ravel().tolist()):
                    yield (*start, component, value)


def _leaf_rows(estimate: Estimate) -> Iterator[Row]:
    for name, leaf in estimate.leaves.items():
        yield ("mean_variance", name, leaf.size, *leaf.mean_variance)


def _curve_rows(estimate: Estimate) -> Iterator[Row]:
    for quantity, curve in estimate.curves.items():
        for point in zip(*(column.tolist() for column in curve), strict=True):
            yield (quantity, *point)


_TABLES: dict[str, tuple[Callable[[Estimate], Iterator[Row]], tuple[str, ...]]] = {
    "summary": (_summary_rows, ("part", "value", "low", "high")),
    "components": (_component_rows, ("component", "value")),
    "leaves": (_leaf_rows, ("leaf", "size", "value", "low", "high")),
    "curves": (_curve_rows, ("step", "value", "low", "high")),
}
_LACKING = {
    "leaves": "x is one array, so it has no leaves; they come from a tree",
    "curves": "a study at one point has no curves; they come from studies.compare and Tracker",
}


def tables_of(study: StudyFigures) -> list[str]:
    """The names of the tables that this study has."""
    return [
        table
        for table in _TABLES
        if table not in _LACKING or any(getattr(estimate, table) for estimate in study.values())
    ]


def _tidy(study: StudyFigures, table: str) -> tuple[list[str], Iterator[Row]]:
    rows_of, columns = _TABLES[_checks.choice("table", table, _TABLES)]
    if table not in tables_of(study):
        raise ValueError(_LACKING[table])
    if table == "components" and "leaves" in tables_of(study):
        columns = ("leaf", *columns)
    rows = (
        (name, *row, *study.settings.values(), _warnings_about(study, name), estimate.bias_verdict)
        for name, estimate in study.items()
        for row in rows_of(estimate)
    )
    return ["estimator", "quantity", *columns, *study.settings, "warnings", "bias_verdict"], rows


def _warnings_about(study: StudyFigures, name: str) -> str | None:
    prefix = f"{name!r}: "
    own = [text.removeprefix(prefix) for text in study.warnings if text.startswith(prefix)]
    return " ".join(own) or None


def _csv_cell(cell: Any) -> Any:
    if isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return None if isinstance(cell, float) and math.isnan(cell) else cell


def _json_cell(cell: Any) -> Any:
    if isinstance(cell, int) and cell >= 2**63:
        return hex(cell)  # A long seed. pandas refuses it as a number, and rounds it as digits.
    return None if isinstance(cell, float) and not math.isfinite(cell) else cell
