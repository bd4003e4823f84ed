"""How time and memory grow with the data: the cases that `--growth` runs, and their table."""

from collections.abc import Callable, Sequence

from fastopt_bench import units
from fastopt_bench.registry import LIMIT, Size
from fastopt_bench.results import CaseResult
from fastopt_bench.selection import Run

_FACTOR = 10
_MOST_GROWN = 1_000_000  # Ten times a larger case would take a minute, or most of the memory.


def growth_runs(runs: Sequence[Run]) -> list[Run]:
    """One case of each operation, at two sizes ten times apart.

    A small, quick case grows from its usual size, and any other grows up to it.
    """
    cases: dict[str, list[Run]] = {}
    for run in runs:
        if _extent(run):
            cases.setdefault(run.operation.name, []).append(run)
    if not cases:
        raise ValueError("no selected case has a size that grows")
    pairs: list[Run] = []
    for choices in cases.values():
        small = [run for run in choices if _extent(run) <= _MOST_GROWN]
        usual = max(small, key=_extent) if small else min(choices, key=_extent)
        if small and not usual.case.long:
            pairs += [usual, usual._replace(scale=_FACTOR)]
        else:
            pairs += [usual._replace(scale=1 / _FACTOR), usual]
    return pairs


def _extent(run: Run) -> int:
    """Roughly how many elements a case has along its sizes that grow; 0 if it has none."""
    sizes = [size for size in run.case.parameters.values() if isinstance(size, Size)]
    return max((size.usual**size.power for size in sizes if size.power), default=0)


def growth_rows(cases: Sequence[CaseResult]) -> list[dict[str, str]]:
    """A row for each scaled case whose size changed, beside the same case at its usual size."""
    timed = [case for case in cases if case.scale and case.subject in case.figures]
    return [
        _row(*sorted((usual, scaled), key=lambda case: case.scale))
        for scaled in timed
        for usual in timed
        if usual.scale == 1 and usual.identity == scaled.identity and usual.case != scaled.case
    ]


def _row(small: CaseResult, large: CaseResult) -> dict[str, str]:
    before, after = small.figures[small.subject], large.figures[large.subject]

    def change(figure: str, show: Callable[[float | None], str]) -> str:
        return " → ".join(filter(None, (show(before.get(figure)), show(after.get(figure)))))

    return {
        "work": small.title,
        "grown to": large.case,
        "data": f"{large.scale / small.scale:g}×",
        "time": change("seconds", units.duration),
        "ratio": units.ratio(after["seconds"] / before["seconds"]),
        "of limit": units.share(large.speedup(over=LIMIT)),
        "extra memory": change("extra_bytes", units.size),
    }
