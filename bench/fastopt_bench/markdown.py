"""The results as Markdown: the conditions, the targets, and a table for each family."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from fastopt_bench import units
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
    usual = {_identity(case): case for case in results.cases if case.scale == 1}
    grown = [case for case in results.cases if case.scale != 1 and _identity(case) in usual]
    shown = [case for case in results.cases if case not in grown]
    sections = {"Conditions": _conditions(results.conditions), "Targets": _targets(shown)}
    for family in dict.fromkeys(case.family for case in shown):
        members = [case for case in shown if case.family == family]
        sections[family.replace("_", " ").capitalize()] = _family(members)
    sections["Growth"] = _growth([(usual[_identity(case)], case) for case in grown])
    return "\n\n".join(f"## {heading}\n\n{body}" for heading, body in sections.items() if body)


def _identity(case: CaseResult) -> tuple[str, str, str]:
    return case.operation, case.usual_case, case.device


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
            "work": _work(case) if position == 0 else "",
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
    ours = _own(case)
    others = [_other(case, name) for name in case.others]
    others += [f"**{part} failed**" for part in case.failures]
    return {
        "work": _work(case),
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


def _growth(pairs: Sequence[tuple[CaseResult, CaseResult]]) -> str:
    """How time and memory changed from the usual size, for the cases whose size did."""

    def change(figure: str, show: Callable[[float | None], str], *cases: CaseResult) -> str:
        return " → ".join(filter(None, (show(_own(case).get(figure)) for case in cases)))

    rows = [
        {
            "work": _work(usual),
            "grown to": grown.case,
            "data": f"{grown.scale:g}×",
            "time": change("seconds", units.duration, usual, grown),
            "ratio": units.ratio(_own(grown)["seconds"] / _own(usual)["seconds"]),
            "of limit": units.share(grown.speedup(over=LIMIT)),
            "extra memory": change("extra_bytes", units.size, usual, grown),
        }
        for usual, grown in pairs
        if grown.scale and grown.case != usual.case and _own(usual) and _own(grown)
    ]
    return _table(rows)


def _own(case: CaseResult) -> Mapping[str, float]:
    return case.figures.get(case.subject, {})


def _work(case: CaseResult) -> str:
    return case.title.replace(case.operation, f"`{case.operation}`", 1)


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
