"""Plain-text tables, with a row for each contender."""

from collections.abc import Sequence

from fastopt_bench import units
from fastopt_bench.registry import LIMIT, OURS
from fastopt_bench.results import CaseResult, Verdict

_HEADINGS = ("", "time", "fastopt is", "GB/s", "extra memory", "first call", "error", "")


def case_table(result: CaseResult) -> str:
    lines = [f"{result.title}: {result.caption}"]
    if result.figures:
        lines += _aligned([_HEADINGS, *(_row(result, name) for name in result.figures)])
    lines += [f"  skipped {name}: {reason}" for name, reason in result.skipped.items()]
    lines += [f"  FAILED in {part}: {trace.rstrip()}" for part, trace in result.failures.items()]
    lines += [f"  {_verdict_line(verdict)}" for verdict in result.verdicts]
    return "\n".join(lines) + "\n"


def summary(cases: Sequence[CaseResult]) -> str:
    """A count of the targets, and every miss and failure again."""
    fates = [verdict.held for case in cases for verdict in case.verdicts]
    lines = [
        f"Targets: {fates.count(True)} held, {fates.count(False)} missed, "
        f"{fates.count(None)} not judged."
    ]
    for case in cases:
        lines += [f"  {case.title}: {_verdict_line(v)}" for v in case.verdicts if v.held is False]
        lines += [f"  {case.title}: FAILED in {part}" for part in case.failures]
    return "\n".join(lines)


def _verdict_line(verdict: Verdict) -> str:
    fate = {True: "held", False: "MISSED", None: "not judged"}[verdict.held]
    return f"{fate}: {verdict.target} ({verdict.measured})"


def _row(result: CaseResult, name: str) -> Sequence[str]:
    figures = result.figures[name]
    compared = units.share if name == LIMIT else units.ratio
    own = {} if name == LIMIT else figures
    return (
        name,
        units.median_time(figures),
        "" if name == OURS else compared(result.speedup(over=name)),
        units.number(result.bandwidth(name)),
        units.size(own.get("extra_bytes")),
        units.duration(own.get("first_call_seconds")),
        units.error(own.get("error")),
        units.reported(figures),
    )


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Words to the left and numbers to the right, without the columns that nobody fills."""
    columns = []
    for heading, *cells in zip(*rows, strict=True):
        if any(cells):
            width = max(map(len, [heading, *cells]))
            pad = str.rjust if heading else str.ljust
            columns.append([pad(cell, width) for cell in (heading, *cells)])
    return ["  " + "  ".join(row).rstrip() for row in zip(*columns, strict=True)]
