"""Reading a series of counts from a text file, as people and spreadsheets write them."""

from __future__ import annotations

import codecs
import csv
import re
import unicodedata
from collections import Counter
from pathlib import Path
from typing import NamedTuple

# "1.000" and "1,000" are left out, since either could be one or a thousand.
_COUNT = re.compile(r"\+?([0-9]+)(?:[.,](?:0{1,2}|0{4,}))?")
_SCIENTIFIC = re.compile(r"\+?[0-9]+(\.[0-9]+)?[eE][+-]?[0-9]{1,2}")
_NUMERIC = re.compile(r"[+-]?[0-9][0-9., ]*([eE][+-]?[0-9]+)?")
_TIME = re.compile(r"[0-9]+|[0-9]{4}(-[0-9]{2}){1,2}")
_DATE = re.compile(r"[0-9]+[-/][0-9]")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum)\b", re.IGNORECASE)
_TIME_NAMES = ("day", "date", "week", "month", "year", "time")
_MISSING = ("na", "n/a", "nan", "null", "none", "-", "?")


class _Row(NamedTuple):
    line: int
    cells: list[str]


def read_counts(path: Path, column: str | None = None) -> list[int]:
    """The counts in a file, in order. Whatever could be misread is refused, with its line.

    The file may have titles, a header and other columns. The counts are in `column` (a name, or a
    number from 1), or else in the one named "count", or the only numbers beside the time.
    """
    try:
        return _counts(_rows(_decode(path.read_bytes())), column)
    except OSError as error:
        raise OSError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    if b"\0" in data:
        raise ValueError("this is not a text file; save it as CSV in UTF-8")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("latin-1")  # Only names can hold what the legacy encodings disagree on.


def _rows(text: str) -> list[_Row]:
    """The cells of each line, without comments, or columns that are empty throughout."""
    text = unicodedata.normalize("NFKC", text).replace("\r\r\n", "\n").rstrip("\x1a")
    lines = {
        number: line
        for number, line in enumerate(text.splitlines(), start=1)
        if not re.match(r"\s*#(?![A-Z/]+\d?[!?]|N/A)|sep=.$", line)  # But not errors like #REF!.
    }
    filled = [line for line in lines.values() if line.strip()]
    delimiter = next(
        (each for each in "\t;|," if 2 * sum(each in line for line in filled) > len(filled)), " "
    )
    rows = []
    for number, line in lines.items():
        stripped = line.strip() if delimiter == " " else line
        cells = next(csv.reader([stripped], delimiter=delimiter, skipinitialspace=True), [])
        rows.append(_Row(number, [cell.strip() for cell in cells]))
    used = {index for row in rows for index, cell in enumerate(row.cells) if cell}
    return [
        _Row(line, [cell for index, cell in enumerate(cells) if index in used])
        for line, cells in rows
    ]


def _counts(rows: list[_Row], column: str | None) -> list[int]:
    filled = [row for row in rows if any(row.cells)]
    wanted = ("count", "counts") if column is None else (column.strip().casefold(),)
    headers = [
        line
        for line, cells in filled
        if any(cell.casefold() in wanted and not _is_value(cell) for cell in cells)
    ]
    # Whatever stands above a header that names the column is a title.
    below = headers[0] if headers else 0
    data = [row for row in filled if row.line > below and _is_data(row.cells)]
    if not data:
        raise ValueError("there are no numbers in it")
    width = Counter(len(row.cells) for row in data).most_common(1)[0][0]
    # A title may hold a number, but then it has other words too, and another number of cells.
    start = next(row for row in data if len(row.cells) == width or all(map(_is_value, row.cells)))
    below = below or start.line - 1
    above = [row.cells for row in filled if row.line <= below]
    header = above[-1] if above and len(above[-1]) == width else None
    body = [row for row in filled if row.line > below]
    if len(body) == 1 and header is None and column is None:
        return [_count(start.line, cell) for cell in start.cells]

    for line, cells in body:
        if len(cells) != width:
            raise ValueError(f"line {line} has {len(cells)} cells, but most lines have {width}")
    index = _column_index(header, body, column, wanted)
    counts = [_count(line, cells[index]) for line, cells in body]
    if width == 1:
        blank = [
            row for row in rows if start.line < row.line < body[-1].line and not any(row.cells)
        ]
        if blank:
            raise ValueError(
                f"line {blank[0].line} is empty; fill in its count, or delete the line"
            )
    elif index > 0:
        if _TOTAL.match(body[-1].cells[0]) and counts[-1] == sum(counts[:-1]):
            body, counts = body[:-1], counts[:-1]
        _require_order_of_time(body)
    return counts


def _is_data(cells: list[str]) -> bool:
    return any(_is_value(cell) or _DATE.match(cell) for cell in cells)


def _is_value(cell: str) -> bool:
    return bool(_NUMERIC.fullmatch(cell)) or cell.lower() in _MISSING or cell.startswith("#")


def _column_index(
    header: list[str] | None, body: list[_Row], column: str | None, wanted: tuple[str, ...]
) -> int:
    width, names = len(body[0].cells), [name.casefold() for name in header or []]
    matches = [index for index, name in enumerate(names) if name in wanted]
    if column is None and not matches:
        # The first column is the time if any other holds numbers.
        numeric = [i for i in range(width) if any(_is_value(row.cells[i]) for row in body)]
        numeric = [index for index in numeric if index > 0] or numeric
        matches = [index for index in numeric if not (names and names[index] in _TIME_NAMES)]
    if len(matches) == 1:
        return matches[0]
    if column is not None and column.isdecimal() and 1 <= int(column) <= width:
        return int(column) - 1
    columns = ", ".join(map(repr, header)) if header else f"1 to {width}"
    trouble = "which column holds the counts is not clear"
    if column is not None:
        trouble = f"no single column is {column!r}"
    raise ValueError(f"{trouble}; give one of {columns} as --column")


def _count(line: int, cell: str) -> int:
    if whole := _COUNT.fullmatch(cell):
        return int(whole[1])
    if _SCIENTIFIC.fullmatch(cell) and float(cell).is_integer():
        return int(float(cell))
    raise ValueError(
        f"line {line} has {cell!r} for a count; it must be a whole number, at least 0, with no "
        "thousands separator"
    )


def _require_order_of_time(body: list[_Row]) -> None:
    """Refuse totals and titles, and a first column of numbers or ISO dates that does not rise."""
    times = [_TIME.fullmatch(row.cells[0]) for row in body]
    mostly_times = 2 * sum(map(bool, times)) > len(times)
    earlier: tuple[int, ...] = ()
    for (line, (label, *_)), time in zip(body, times, strict=True):
        if _TOTAL.match(label) or (mostly_times and not time):
            raise ValueError(
                f"line {line} starts with {label!r}, so it looks like a total or a title; delete it"
            )
        if mostly_times:
            later = tuple(map(int, label.split("-")))
            if later <= earlier:
                raise ValueError(
                    f"line {line} starts with {label}, which does not come after the line before; "
                    "sort the rows by time, or delete the first column if it is not the time"
                )
            earlier = later
