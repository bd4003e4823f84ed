"""Plain-text tables, with a row for each contender."""

from collections.abc import Sequence

from fastopt_bench import units
from fastopt_bench.growth import growth_rows
from fastopt_bench.registry import GENERIC, LIMIT
from fastopt_bench.results import CaseResult, Verdict


def case_table(result: CaseResult) -> str:
    lines = [f"{result.title}: {result.caption}".removesuffix(": ")]
    if result.figures:
        versus = f"{result.subject} is"
        headings = ("", "time", versus, "GB/s", "extra memory", "first call", "error", "")
        lines += _aligned([headings, *(_row(result, name) for name in result.figures)])
    if result.subject in result.skipped:
        lines.append(f"  skipped: {result.skipped[result.subject]}")
    else:
        lines += [f"  skipped {name}: {reason}" for name, reason in result.skipped.items()]
    lines += [f"  FAILED in {part}: {trace.rstrip()}" for part, trace in result.failures.items()]
    lines += [f"  {_verdict_line(verdict)}" for verdict in result.verdicts]
    return "\n".join(lines) + "\n"


def summary(cases: Sequence[CaseResult], *, first_look: bool = False) -> str:
    """A row for each case, then the missed targets or, after a first look, what it all means."""
    headings = ("", "time", "GB/s", "of limit", "error", "speed-up", "")
    lines = [*_aligned([headings, *map(_summary_row, cases)]), ""] if len(cases) > 1 else []
    lines += _explanation(cases) if first_look else _targets(cases)
    if any(case.scale == 0 for case in cases):
        lines.append("The sizes were tiny, so these times mean nothing.")
    lines += [f"  {case.title}: FAILED in {part}" for case in cases for part in case.failures]
    return "\n".join(lines).rstrip()


def growth_table(cases: Sequence[CaseResult]) -> str:
    if not (rows := growth_rows(cases)):
        return "No case was timed at two sizes."
    _, *headings = rows[0]
    return "\n".join(_aligned([["", *headings], *(list(row.values()) for row in rows)]))


def _summary_row(case: CaseResult) -> Sequence[str]:
    if case.subject not in case.figures:
        return (case.title, "", "", "", "", "", case.skipped.get(case.subject, "failed"))
    speedup, rival = case.fastest_rival() or (case.speedup(over=GENERIC), "unfused NumPy")
    return (
        case.title,
        units.median_time(case.figures[case.subject]),
        units.number(case.bandwidth(case.subject)),
        units.share(case.speedup(over=LIMIT)),
        units.error(case.figures[case.subject].get("error")),
        units.ratio(speedup),
        f"over {rival}" if speedup else "",
    )


def _explanation(cases: Sequence[CaseResult]) -> list[str]:
    lines = [
        "The limit is a loop that only moves the same bytes. Small cases are all call overhead.",
        "The speed-up is over the fastest rival that is installed.",
    ]
    reasons = {reason for case in cases for reason in case.skipped.values()}
    if absent := sorted(r.split()[0] for r in reasons if r.endswith("is not installed")):
        lines[-1] += f" fastopt's bench extra adds {', '.join(absent)}."
    return [*lines, "For more, see --list and --help, or name an operation."]


def _targets(cases: Sequence[CaseResult]) -> list[str]:
    verdicts = [(case, verdict) for case in cases for verdict in case.verdicts]
    if not verdicts:
        return []
    fates = [verdict.held for _, verdict in verdicts]
    held, missed, unjudged = map(fates.count, (True, False, None))
    return [
        f"Targets: {held} held, {missed} missed, {unjudged} not judged.",
        *(f"  {case.title}: {_verdict_line(v)}" for case, v in verdicts if v.held is False),
    ]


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
        "" if name == result.subject else compared(result.speedup(over=name)),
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
