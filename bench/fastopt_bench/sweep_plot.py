"""A sweep's picture: every contender's speed against the size, beside the byte limit."""

from collections.abc import Sequence
from typing import Any

from matplotlib.figure import Figure

from fastopt_bench.registry import LIMIT
from fastopt_bench.results import CaseResult

_COLUMNS = 3


def draw_sweeps(cases: Sequence[CaseResult]) -> Figure:
    """A panel for each operation, and for each setting of its other parameters."""
    panels: dict[str, list[CaseResult]] = {}
    for case in cases:
        others = (word for word in case.title.split() if not word.startswith(f"{case.swept}="))
        panels.setdefault(" ".join(others), []).append(case)
    columns = min(len(panels), _COLUMNS)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(7, 5 * columns), 4.2 * rows), layout="constrained")
    for place, (title, members) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(rows, columns, place)
        _draw_panel(axes, sorted(members, key=lambda case: case.size or 0))
        axes.set_title(title, loc="left", fontsize=11, parse_math=False)
    return figure


def _draw_panel(axes: Any, cases: Sequence[CaseResult]) -> None:
    counts_bytes = all(case.bytes_moved for case in cases)
    styles: dict[str, dict[str, Any]] = {
        cases[0].subject: {"color": "black", "linewidth": 2.2, "zorder": 3},
        LIMIT: {"color": "#8a949e", "linestyle": "--", "marker": ""},
    }
    for name in dict.fromkeys(name for case in cases for name in case.figures):
        timed = [case for case in cases if name in case.figures]
        speeds = [c.bandwidth(name) if counts_bytes else c.figures[name]["seconds"] for c in timed]
        style = {"marker": "o", "markersize": 4, **styles.get(name, {})}
        axes.plot([case.size for case in timed], speeds, label=name, **style)
    axes.set(xscale="log", xlabel=cases[0].swept)
    if counts_bytes:
        axes.set(ylabel="GB/s", ylim=(0, None))
    else:
        axes.set(ylabel="seconds", yscale="log")
    axes.spines[["right", "top"]].set_visible(False)
    axes.grid(color="#e3e6e9")
    for text in axes.legend(frameon=False).get_texts():
        text.set_parse_math(False)
