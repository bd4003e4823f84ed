"""The results as Markdown: the conditions, the targets, and a table for each family."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fastopt_bench import units
from fastopt_bench.growth import growth_rows
from fastopt_bench.registry import LIMIT
from fastopt_bench.results import CaseResult, Conditions, Results

BEGIN, END = "<!-- begin generated tables -->", "<!-- end generated tables -->"

_FATES = {True: "held", False: "**missed**", None: "not judged"}


def write(results: Results, path: Path) -> None:
    """Write the tables. In a page that holds `BEGIN` and `END`, only what lies between changes."""
    page = path.read_text(encoding="utf-8") if path.exists() else ""
    before, begins, rest = page.partition(BEGIN)
    _, ends, after = rest.partition(END)
    if not (begins and ends):
        before, after = "", "\n"
    path.write_text(f"{before}{BEGIN}\n\n{render(results)}\n\n{END}{after}", encoding="utf-8")


def render(results: Results) -> str:
    usual = {case.identity for case in results.cases if case.scale == 1}
    shown = [case for case in results.cases if case.scale == 1 or case.identity not in usual]
    sections = {"Conditions": _conditions(results.conditions), "Targets": _targets(shown)}
    for family in dict.fromkeys(case.family for case in shown):
        members = [case for case in shown if case.family == family]
        sections[family.replace("_", " ").capitalize()] = _family(members)
    grown = growth_rows(results.cases)
    sections["Growth"] = _table([row | {"work": _work(row["work"])} for row in grown])
    return "\n\n".join(f"## {heading}\n\n{body}" for heading, body in sections.items() if body)


def _conditions(runs: Sequence[Conditions]) -> str:
    """One paragraph for each machine, however many runs were made on it."""
    machines: dict[str, list[Conditions]] = {}
    for run in runs:
        machines.setdefault(_listing(run.hardware, ": "), []).append(run)
    paragraphs = []
    for hardware, made in machines.items():
        versions = (_listing({k: v}, " ") for run in made for k, v in run.versions.items())
        paragraphs.append(
            f"- Command: {_distinct(f'`{run.command}`' for run in made)}\n"
            f"- Date: {_distinct(run.date for run in made)}\n"
            f"- Hardware: {hardware}\n"
            f"- Versions: {_distinct(versions)}"
        )
    return "\n\n".join(paragraphs)


def _targets(cases: Sequence[CaseResult]) -> str:
    rows = [
        {
            "work": _work(case.title) if position == 0 else "",
            "target": verdict.target,
            "measured": verdict.measured,
            "verdict": _FATES[verdict.held],
        }
        for case in cases
        for position, verdict in enumerate(case.verdicts)
    ]
    return _table(rows)


def _family(cases: Sequence[CaseResult]) -> str:
    captions = {case.operation: case.caption for case in cases}
    legend = "\n".join(f"- `{operation}`: {caption}" for operation, caption in captions.items())
    return f"{legend}\n\n{_table([_case_row(case) for case in cases])}"


def _case_row(case: CaseResult) -> dict[str, str]:
    ours = case.figures.get(case.subject, {})
    others = [_other(case, name) for name in case.others]
    others += [f"**{part} failed**" for part in case.failures]
    return {
        "work": _work(case.title),
        "time": _with_reported(units.median_time(ours), ours) if ours else "not run",
        "GB/s": units.number(case.bandwidth(case.subject)) if ours else "",
        "of limit": units.share(case.speedup(over=LIMIT)),
        "extra memory": units.size(ours.get("extra_bytes")),
        "first call": units.duration(ours.get("first_call_seconds")),
        "error": units.error(ours.get("error")),
        "others (speed-up over them)": "<br>".join(others),
    }


def _other(case: CaseResult, name: str) -> str:
    """A rival's time, and our speed-up over it, in bold where that is a loss."""
    figures, speedup = case.figures[name], case.speedup(over=name)
    text = f"{name} {units.duration(figures['seconds'])}"
    if speedup is not None:
        lost = round(speedup, 2) < 1 and not name.startswith(case.subject)
        text += f" (**{units.ratio(speedup)}**)" if lost else f" ({units.ratio(speedup)})"
    return _with_reported(text, figures)


def _work(title: str) -> str:
    operation, _, case = title.partition(" ")
    return f"`{operation}` {case}".rstrip()


def _with_reported(text: str, figures: Mapping[str, float]) -> str:
    return ", ".join(filter(None, (text, units.reported(figures))))


def _listing(fields: Mapping[str, str], separator: str) -> str:
    return "; ".join(f"{name}{separator}{value}" for name, value in fields.items())


def _distinct(items: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(items))


def _table(rows: Sequence[Mapping[str, str]]) -> str:
    """A table without the columns that no row fills; for no rows, nothing."""
    if not rows:
        return ""
    headings = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    cells = ([row[heading].replace("|", "\\|") for heading in headings] for row in rows)
    lines = [headings, ["---"] * len(headings), *cells]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
