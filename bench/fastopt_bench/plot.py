"""One picture: each case's speed-up over its fastest rival, and its share of the byte limit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from fastopt_bench import units
from fastopt_bench.registry import LIMIT
from fastopt_bench.results import CaseResult, Results
from fastopt_bench.sweep_plot import draw_sweeps

_AHEAD, _BEHIND, _NEUTRAL, _RULE = "#2a6fb0", "#d1603d", "#8a949e", "#e3e6e9"
_ROW_INCHES, _BAR_HEIGHT = 0.23, 0.66


def draw(results: Results, path: Path) -> None:
    """Draw the sweeps, or else the cases that `drawn_cases` picks; or raise a `ValueError`."""
    swept = [case for case in results.cases if case.swept and case.figures]
    figure = draw_sweeps(swept) if swept else _draw_bars(drawn_cases(results.cases))
    machines = dict.fromkeys(_machine(run.hardware) for run in results.conditions)
    figure.supxlabel("; ".join(machines), fontsize=9)
    figure.savefig(path, dpi=100)


def _draw_bars(cases: Sequence[CaseResult]) -> Figure:
    if not cases:
        raise ValueError("there is nothing to plot: no case has a rival or a byte limit")
    figure = Figure(figsize=(9.5, 1.3 + _ROW_INCHES * len(cases)), layout="constrained")
    speedups, shares = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1.4])
    _draw_speedups(speedups, cases)
    _draw_shares(shares, cases)
    speedups.set_yticks(range(len(cases)), [case.title for case in cases], parse_math=False)
    speedups.set_ylim(len(cases) - 0.5, -0.5)
    for axes in (speedups, shares):
        axes.spines[["left", "right", "top"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        axes.tick_params(labelsize=9)
        axes.grid(axis="x", color=_RULE)
        axes.set_axisbelow(True)
        for row in range(1, len(cases)):
            if cases[row].operation != cases[row - 1].operation:
                axes.axhline(row - 0.5, color=_RULE, linewidth=0.8)
    return figure


def drawn_cases(cases: Sequence[CaseResult]) -> list[CaseResult]:
    """Every case, won or lost, of the operations that have a speed target; or else of them all.

    The other operations' rivals need not be doing the same work, as when Adam trains beside K-BFGS.
    """
    usual = [case for case in cases if case.scale == 1] or cases
    measured = [case for case in usual if case.fastest_rival() or case.speedup(over=LIMIT)]
    raced = {case.operation for case in measured if any(v.about_speed for v in case.verdicts)}
    return [case for case in measured if case.operation in raced] or measured


def _draw_speedups(axes: Any, cases: Sequence[CaseResult]) -> None:
    rows = {row: found for row, case in enumerate(cases) if (found := case.fastest_rival())}
    for row, (speedup, rival) in rows.items():
        colour = _AHEAD if speedup >= 1 else _BEHIND
        axes.barh(row, speedup - 1, _BAR_HEIGHT, left=1, color=colour)
        _label(axes, f"{units.ratio(speedup)} {rival}", max(speedup, 1), row)
    values = [1.0, *(speedup for speedup, _ in rows.values())]
    low, high = min(values) / 1.15, max(values)
    axes.set_xscale("log")
    axes.set_xlim(low, high * max(high / low, 2) ** 0.35)  # With room for the labels.
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}×"))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_title("Speed-up over the fastest rival", loc="left", fontsize=11)


def _draw_shares(axes: Any, cases: Sequence[CaseResult]) -> None:
    rows = {row: share for row, case in enumerate(cases) if (share := case.speedup(over=LIMIT))}
    for row, share in rows.items():
        axes.barh(row, share, _BAR_HEIGHT, color=_NEUTRAL)
        _label(axes, units.share(share), share, row)
    axes.set_xlim(0, 1.3 * max([1.0, *rows.values()]))
    axes.set_xticks([0, 0.5, 1])
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title("Share of the byte limit", loc="left", fontsize=11)


def _label(axes: Any, text: str, x: float, row: int) -> None:
    style = {"textcoords": "offset points", "va": "center", "fontsize": 8.5, "parse_math": False}
    axes.annotate(text, (x, row), (4, 0), **style)


def _machine(hardware: dict[str, str]) -> str:
    return hardware.get("card") or f"{hardware['processor']}, {hardware['threads']} threads"
