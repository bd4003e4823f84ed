"""Reading a series of counts from a table in a text file. What could be misread is refused."""

from __future__ import annotations

import contextlib
import csv
import json
import re
import unicodedata
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from dateutil.parser import parse

_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d\d?)?")
_THOUSANDS = re.compile(r"\+?\d+[.,]\d{3}")  # "1.000" could be one or a thousand.
_VALUE = re.compile(r"[+-]?\d[\d.,:/ e+-]*|#.*|na|n/a|nan|null|none|[-?]", re.IGNORECASE)
_COMMENT = re.compile(r"sep=.$| *#(#* |$|(?![A-Z/]+\d?[!?]|N/A)[^\W\d])")  # Not #1, nor #REF!.
_SUMMARY = re.compile(r"(grand |sub)?(totals?|sum|mean|average)\b", re.IGNORECASE)
_TIME_NAME = re.compile(r"(day|date|week|month|year|hour|time|timestamp)s?", re.IGNORECASE)
_DATE = re.compile(r"\d[-/:]\d|\d\.\d+\.|\b(1[6-9]|20)\d\d|^\w+[ -]\d\d?$|^\d\d?[ -]\w+$")
_STRAY_BYTES_AS_LATIN_1 = {0xDC00 + byte: byte for byte in range(128, 256)}
_ORIGIN = datetime(2001, 1, 1)  # It supplies what a date leaves out.

Rows = dict[int, list[str]]  # All three are keyed by the number of the line.
Column = dict[int, str]
Times = dict[int, float]


def read_counts(path: Path, column: str | None = None) -> list[int]:
    """The counts in `column` (a name, or a number from 1), in order of time."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data), "surrogateescape")
        return _counts(_rows(text.translate(_STRAY_BYTES_AS_LATIN_1)), column)
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def _rows(text: str) -> Rows:
    """The cells of each line but comments, without the columns that are empty throughout."""
    if "\0" in text:
        raise ValueError("this is not a text file; save it as CSV in UTF-8")
    text = unicodedata.normalize("NFKC", text).replace("\r\r\n", "\n").rstrip("\x1a")
    lines = {n: s.strip(" ") for n, s in enumerate(text.splitlines(), 1) if not _COMMENT.match(s)}
    samples = [re.sub('".*?"|\'', "", s) for s in lines.values() if re.search(r"\d", s)] or [""]
    sniffer = csv.Sniffer()
    sniffer.preferred = list("\t;|, ")  # With the space added below, one column has a delimiter.
    delimiter = sniffer.sniff(f"{samples[len(samples) // 2]} ", "\t;|, ").delimiter
    rows = {}
    for number, line in lines.items():  # One at a time, or a stray quote would swallow the rest.
        (rows[number],) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    used = {index for row in rows.values() for index, cell in enumerate(row) if cell.strip()}
    return {n: [cell.strip() for i, cell in enumerate(row) if i in used] for n, row in rows.items()}


def _counts(rows: Rows, column: str | None) -> list[int]:
    wanted = {"count", "counts"} if column is None else {column.strip().casefold()}
    header, start = _header({line: row for line, row in rows.items() if any(row)}, wanted)
    body = {line: row for line, row in rows.items() if line >= start and any(row)}
    last = max(body)
    if len(body) == 1 and not any(header) and column is None:
        return [_count(last, cell) for cell in body[last]]
    if len(header) == 1:  # There a blank line is a missing count.
        body = {line: row or [""] for line, row in rows.items() if start <= line <= last}
    for line, row in body.items():
        if len(row) != len(header):
            raise ValueError(f"line {line} has {len(row)} cells, but the table has {len(header)}")

    columns = {i: {line: row[i] for line, row in body.items()} for i in range(len(header))}
    found = [i for i in columns if {header[i].casefold(), str(i + 1)} & wanted]
    if not found and column is None:  # pandas leaves its index unnamed.
        found = [i for i in columns if _as_numbers(columns[i]) and (header[i] or not any(header))]
        found = [i for i in found if not _TIME_NAME.fullmatch(header[i])]
    time = _time_column(header, {i: cells for i, cells in columns.items() if [i] != found})
    if any(header) or time == 0:  # "1,200" could be one count.
        found = [i for i in found if i != time]
    if len(found) != 1:
        trouble = f"is {column!r}" if column else "holds the counts"
        choices = ", ".join(map(repr, header)) if any(header) else f"1 to {len(header)}"
        raise ValueError(f"no single column {trouble}; give one of {choices} as --column")

    counts = {line: _count(line, cell) for line, cell in columns[found[0]].items()}
    ends_in_sum = 2 * counts[last] == sum(counts.values())
    if ends_in_sum and any(map(_SUMMARY.match, body[last])):
        del counts[last]
    if time is not None:
        return [counts[line] for line in _order_of_time({n: columns[time][n] for n in counts})]
    for line in counts:
        if any(map(_SUMMARY.match, body[line])) or (ends_in_sum and line == last > start + 2):
            raise ValueError(f"line {line} looks like a total; delete it, or give each row a time")
    return list(counts.values())


def _header(rows: Rows, wanted: set[str]) -> tuple[list[str], int]:
    """The header, which is blank if there is none, and the first line below it and the titles."""
    data = [line for line, row in rows.items() if any(map(_VALUE.fullmatch, row))]
    if not data:
        raise ValueError("there are no numbers in it")
    for line, row in rows.items():
        if line < data[-1] and any(cell.casefold() in wanted for cell in row if not cell.isdigit()):
            return row, line + 1
    width = len(rows[data[len(data) // 2]])
    # A title may hold a number, but then it has other words too, and another number of cells.
    first = next(n for n in data if len(rows[n]) == width or all(map(_VALUE.fullmatch, rows[n])))
    above = [line for line in rows if line < first and len(rows[line]) == width]
    if not above:
        return [""] * width, first
    line = above[0] if width == 1 else above[-1]  # A lone word under a header is a spoilt count.
    return rows[line], line + 1


def _count(line: int, cell: str) -> int:
    value = _as_numbers({line: cell}).get(line, -1.0)
    if value >= 0 and value.is_integer() and not _THOUSANDS.fullmatch(cell):
        return int(value)
    needed = "a whole number, at least 0, with no thousands separator"
    raise ValueError(f"line {line} has {cell!r} for a count; it must be {needed}")


def _time_column(header: list[str], columns: dict[int, Column]) -> int | None:
    """Dates come first, then a column named for a time, then numbers that trend or all differ."""
    ranked = []
    for index, cells in columns.items():
        sample, numbers = list(cells.values())[(len(cells) - 1) // 2], _as_numbers(cells)
        dated = _DATE.search(sample) and not _NUMBER.fullmatch(sample)
        named = _TIME_NAME.fullmatch(header[index]) and re.search(r"\d", sample)
        trend = abs(sum((b > a) - (b < a) for a, b in pairwise(numbers.values())))
        distinct = len(set(filter(float.is_integer, numbers.values())))
        if dated or named or 1 < len(numbers) <= max(2 * trend, distinct):
            ranked.append((not dated, not named, header[index] in ("", "index", "id"), index))
    return min(ranked)[-1] if ranked else None


def _order_of_time(cells: Column) -> list[int]:
    """The lines, earliest first. Every reading that spaces them evenly must agree on that."""
    times, *others = sorted(_readings(cells), key=lambda each: (-len(each), len(_uneven(each))))
    for line in sorted(cells.keys() - times.keys()):
        raise ValueError(f"line {line} has {cells[line]!r} for a time; correct or delete the line")
    for before, line in _uneven(times):
        fault = "repeats" if times[line] == times[before] else "leaves a gap after"
        where = f"line {line} ({cells[line]}) {fault} line {before} ({cells[before]})"
        raise ValueError(f"{where}; give one series, with a count for every time, even of 0")
    order = sorted(times, key=times.__getitem__)
    for other in (each for each in others if len(each) == len(cells) and not _uneven(each)):
        for line in (later for before, later in pairwise(order) if other[later] < other[before]):
            raise ValueError(f"line {line} has the ambiguous date {cells[line]}; write YYYY-MM-DD")
    return order


def _uneven(times: Times) -> list[tuple[int, int]]:
    """The neighbours in time that are equal or too far apart. Months may differ in length."""
    steps = {(a, b): times[b] - times[a] for a, b in pairwise(sorted(times, key=times.__getitem__))}
    least = min(filter(None, steps.values()), default=1)
    return [lines for lines, step in steps.items() if not 0 < step < 1.125 * least]


def _as_numbers(cells: Column) -> Times:
    return {n: float(s.replace(",", ".")) for n, s in cells.items() if _NUMBER.fullmatch(s)}


def _readings(cells: Column) -> Iterator[Times]:
    """The column as numbers, and as dates in each order. A cell that does not fit is left out."""
    yield _as_numbers({n: re.sub(r"(?i)^(day|week) ?", "", cell) for n, cell in cells.items()})
    for order in {}, {"dayfirst": True}, {"yearfirst": True}:
        times = {}
        for line, cell in cells.items():
            with contextlib.suppress(ValueError, OverflowError):
                date = parse(cell, default=_ORIGIN, ignoretz=True, **order)
                times[line] = (date - _ORIGIN).total_seconds()
        yield times
