"""Reading a series of counts from a table in a text file. What could be misread is refused."""

import contextlib
import csv
import json
import re
from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise, takewhile
from pathlib import Path

_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")
_THOUSANDS = re.compile(r"\d[.,]\d{3}$")  # "1.000" could be one or a thousand.
_MISSING = {"na", "n/a", "nan", "inf", "null", "none", "-", "?", "#n/a", "#div/0!", "#ref!"}
_TIME_NAMES = {"time", "date", "day", "week", "month", "year"}
_SUMMARIES = {"total", "grand total", "sum", "mean", "average"}
_DELIMITERS = "\t;|, \x1f"  # By preference. No file has the last, which leaves one column whole.
_ORIGIN = datetime(2001, 1, 1)  # It supplies what a date leaves out.

Rows = dict[int, list[str]]  # Both are keyed by the number of the line.
Column = dict[int, str]


def read_counts(path: Path, column: str | None = None) -> list[int]:
    """The counts in `column` (a name, or a number from 1), in order of time."""
    data = path.read_bytes()
    wanted = {column.strip().lower()} if column else {"count", "counts"}
    try:
        names, rows = _table(_split(data.decode(json.detect_encoding(data), "replace")), wanted)
        cells, times = _counts_and_times(names, rows, wanted, guess=not column)
        counts = {line: _count(line, cell) for line, cell in cells.items()}
        if times:
            return [counts[line] for line in _order_of_time(times)]
        last = max(counts)
        ends_in_sum = len(counts) > 3 and 2 * counts[last] == sum(counts.values())
        if ends_in_sum or _SUMMARIES & set(rows[last]):
            raise ValueError(f"line {last} looks like a total; delete it, or give each row a time")
        return list(counts.values())
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from error


def _split(text: str) -> Rows:
    """The cells, in lower case, of every line but comments. A typical line gives the delimiter."""
    numbered = enumerate(text.lower().splitlines(), 1)
    lines = {n: line.strip(" ") for n, line in numbered if not line.startswith(("# ", "sep="))}
    by_length = sorted(filter(_has_digit, lines.values()), key=len)
    if "\0" in text or len(by_length) < 2:
        raise ValueError("this is not a table; save it as CSV, with a line for each count")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    delimiter = sniffer.sniff(by_length[len(by_length) // 2] + "\x1f", _DELIMITERS).delimiter
    rows = {}
    for number, line in lines.items():  # One at a time, or a stray quote would swallow the rest.
        (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
        rows[number] = [cell.strip() for cell in cells] or [""]
    return rows


def _table(rows: Rows, wanted: set[str]) -> tuple[list[str], Rows]:
    """The header, which is blank if there is none, and the rows below it.

    The header is the row that names the wanted column, or else the fullest one above the values.
    """
    filled = [line for line in rows if any(rows[line])]
    words = {line for line in filled[:-1] if not any(map(_is_value, rows[line]))}
    above = set(takewhile(words.__contains__, filled))
    # Titles come first, so a tie goes to the row after the last blank line.
    ranked = [(sum(map(bool, rows[line])), line - 1 not in above, line) for line in above]
    fullest = max(ranked)[-1] if ranked else 0
    header = min((line for line in words if wanted & set(rows[line])), default=fullest)
    names = rows[header] if header else [""] * len(rows[filled[0]])
    if len(names) == 1:  # There a blank line is a missing count.
        filled = [line for line in rows if filled[0] <= line <= filled[-1]]
    body = {line: rows[line] for line in filled if line > header}
    for line, row in body.items():
        if len(row) < len(names) or any(row[len(names) :]):
            fault = f"has {len(row)} cells, but line {header or filled[0]} has {len(names)}"
            raise ValueError(f"line {line} {fault}; give every column a name and a value")
    return names, body


def _counts_and_times(
    names: list[str], rows: Rows, wanted: set[str], guess: bool
) -> tuple[Column, Column | None]:
    """The two columns. Of the others with digits, the time is named so, or dates, or the first."""
    columns = [{line: row[i] for line, row in rows.items()} for i in range(len(names))]
    digits = [i for i, c in enumerate(columns) if 2 * sum(map(_has_digit, c.values())) >= len(c)]
    numeric = [i for i in digits if any(map(_NUMBER.fullmatch, columns[i].values()))]
    index = [0] if 0 in digits and any(names) and names[0] in ("", "index", "id") else []
    found = [i for i, name in enumerate(names) if {name, str(i + 1)} & wanted]
    if guess and not found and len(digits) - len(index) <= 2:
        found = [i for i in numeric if i not in index and names[i] not in _TIME_NAMES][-1:]
    if len(found) != 1:
        choices = ", ".join(map(repr, names)) if any(names) else f"1 to {len(names)}"
        raise ValueError(f"cannot tell the column of counts; give one of {choices} as --column")
    others = [i for i in digits if i != found[0]]
    others.sort(key=lambda i: (names[i] not in _TIME_NAMES, i in numeric, i in index))
    return columns[found[0]], columns[others[0]] if others else None


def _count(line: int, cell: str) -> int:
    value = float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else -1.0
    if value >= 0 and value.is_integer() and not _THOUSANDS.search(cell):
        return int(value)
    needed = "a whole number, at least 0, with no thousands separator"
    raise ValueError(f"line {line} has {cell!r} for a count; it must be {needed}")


def _order_of_time(cells: Column) -> list[int]:
    """The lines, earliest first. Every reading that spaces them evenly must agree on that."""
    readings = [(times, _faults(cells, times)) for times in _readings(cells)]
    orders = [sorted(times, key=times.__getitem__) for times, faults in readings if not faults]
    if not orders:
        fault = min((faults for _, faults in readings), key=len)[0]
        raise ValueError(f"{fault}; each time needs one row, even with 0, in a column 'time'")
    for line, *others in zip(*orders, strict=True):
        if set(others) - {line}:
            raise ValueError(f"line {line} has the ambiguous date {cells[line]}; write YYYY-MM-DD")
    lines, start = list(cells), list(cells).index(orders[0][0])
    if start and len(lines) > 3 and orders[0] == lines[start:] + lines[:start]:  # As months can.
        raise ValueError(f"the times start over at line {lines[start]}; sort them, or write dates")
    return orders[0]


def _readings(cells: Column) -> Iterator[dict[int, float]]:
    """The column as numbers, and as dates in each order. A cell that does not fit is left out."""
    from dateutil.parser import parse  # Here, so that `fastopt info` runs from a bare checkout.

    yield {n: float(cell.replace(",", ".")) for n, cell in cells.items() if _NUMBER.fullmatch(cell)}
    for order in {}, {"dayfirst": True}, {"yearfirst": True}:
        seconds = {}
        for line, cell in cells.items():
            with contextlib.suppress(ValueError, OverflowError):
                date = parse(cell.upper(), default=_ORIGIN, ignoretz=True, **order)
                seconds[line] = (date - _ORIGIN).total_seconds()
        yield seconds


def _faults(cells: Column, times: dict[int, float]) -> list[str]:
    faults = [f"line {line} has {cells[line]!r} for a time" for line in cells if line not in times]
    steps = {(a, b): times[b] - times[a] for a, b in pairwise(sorted(times, key=times.__getitem__))}
    least = min(filter(None, steps.values()), default=1)
    for (before, line), step in steps.items():
        if not 0 < step < 1.125 * least:  # Months differ in length.
            fault = "leaves a gap after" if step else "repeats"
            faults.append(f"line {line} ({cells[line]}) {fault} line {before} ({cells[before]})")
    return faults


def _is_value(cell: str) -> bool:
    return cell.lstrip("+-")[:1].isdigit() or cell in _MISSING


def _has_digit(text: str) -> bool:
    return any(map(str.isdigit, text))
