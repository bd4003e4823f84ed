"""A study as a picture."""

import io
from typing import Any

import numpy as np

from fastopt._extras import import_extra
from fastopt.studies.estimate import StudyFigures
from fastopt.studies.intervals import UNKNOWN
from fastopt.studies.report.table import objective_name, printable

_TITLES = {
    "mean_variance": "mean variance of a component",
    "norm_variance": "norm variance",
    "noise_scale": "noise scale (samples)",
    "relative_bias": "relative bias",
}
_ON_LINEAR_SCALE = ("objective", "relative_bias")  # These reach zero.
_WIDE_SPAN = 100  # A shorter logarithmic axis may label its minor ticks, which overlap.
_MOST_LEAF_LABELS = 40
# A bias before BatchNorm, for one, has only rounding for its gradient. So small a share of the
# largest leaf's variance would flatten all the others on a logarithmic axis.
_NEGLIGIBLE_LEAF = 1e-10
# Okabe and Ito's colours, with dashes as well, so that curves stay apart for every reader.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")


def draw(study: StudyFigures) -> Any:
    """A figure with a panel for each quantity, and below them one for a tree's leaves."""
    estimates = list(study.values())
    has_curves, has_leaves = bool(estimates[0].curves), bool(estimates[0].leaves)
    titles = {"objective": objective_name(study)} | _TITLES
    if has_curves:
        quantities = [name for name in titles if any(name in each.curves for each in estimates)]
    else:
        quantities = ["mean_variance", "norm_variance"]
        quantities += ["relative_bias"] * any(each.relative_bias for each in estimates)
    size = (3.7 * len(quantities), 3.6 * (1 + has_leaves))
    figure = _new_figure(figsize=size, dpi=110, layout="constrained")
    grid = figure.add_gridspec(1 + has_leaves, len(quantities))
    for column, quantity in enumerate(quantities):
        panel = figure.add_subplot(grid[0, column], title=_plain(titles[quantity]))
        (_draw_curves if has_curves else _draw_intervals)(panel, study, quantity)
        panel.tick_params(labelleft=has_curves or column == 0)
    if has_leaves:
        _draw_leaves(figure.add_subplot(grid[1, :], title="mean variance in each leaf"), study)
    for panel in figure.axes:
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    if has_curves or has_leaves:
        # Labels are passed by hand, since Matplotlib hides those that start with an underscore.
        lines = list(figure.axes[-1 if has_leaves else quantities.index("norm_variance")].lines)
        place = {"loc": "outside lower center", "ncols": min(len(study), len(quantities) + 1)}
        figure.legend(lines, _labels(study), frameon=False, **place)
    return figure


def _draw_curves(panel: Any, study: StudyFigures, quantity: str) -> None:
    curves = {
        index: estimate.curves[quantity]
        for index, estimate in enumerate(study.values())
        if quantity in estimate.curves
    }
    values = np.concatenate([curve.value for curve in curves.values()])
    if quantity not in _ON_LINEAR_SCALE and (np.isfinite(values) & (values > 0)).any():
        panel.set_yscale("log", nonpositive="mask")
    for index, curve in curves.items():
        marker = "o" if len(curve.steps) == 1 else None
        dashes = _DASHES[index % len(_DASHES)]
        panel.plot(curve.steps, curve.value, color=_colour(index), ls=dashes, marker=marker)
    # The lines set the range, since a band may have no upper end.
    panel.margins(y=0.12)
    panel.set_ylim(panel.get_ylim())
    for index, curve in curves.items():
        low, high = np.clip([curve.low, curve.high], *panel.get_ylim())
        panel.fill_between(curve.steps, low, high, color=_colour(index), alpha=0.2, lw=0)
    if quantity == "relative_bias":
        panel.set_ylim(bottom=0)
        panel.yaxis.set_major_formatter(_as_percent)
    panel.set_xlabel("step")


def _draw_intervals(panel: Any, study: StudyFigures, quantity: str) -> None:
    intervals = [getattr(estimate, quantity) or UNKNOWN for estimate in study.values()]
    values = np.array([interval.value for interval in intervals])
    if quantity not in _ON_LINEAR_SCALE and values.max() > _WIDE_SPAN * values.min() > 0:
        panel.set_xscale("log")
        panel.locator_params(axis="x", numticks=5)
    else:
        panel.xaxis.set_major_formatter(_as_percent if quantity == "relative_bias" else "{x:g}")
        panel.locator_params(axis="x", nbins=4)
    for index, (value, low, high) in enumerate(intervals):
        panel.plot([low, high], [index, index], color=_colour(index), marker="|")
        panel.plot(value, index, color=_colour(index), marker="o", markersize=4)
    panel.set_yticks(range(len(study)), _labels(study))
    panel.set_ylim(len(study) - 0.5, -0.5)


def _draw_leaves(panel: Any, study: StudyFigures) -> None:
    names = list(next(iter(study.values())).leaves)
    for index, estimate in enumerate(study.values()):
        value, low, high = np.array([leaf.mean_variance for leaf in estimate.leaves.values()]).T
        # Side by side, since estimators often agree in some leaves.
        places = np.arange(len(names)) + 0.5 * ((index + 0.5) / len(study) - 0.5)
        negligible = value <= _NEGLIGIBLE_LEAF * np.nanmax(value)
        value[negligible] = low[negligible] = high[negligible] = np.nan
        panel.plot(places, value, color=_colour(index), marker="o", markersize=4, ls="")
        panel.vlines(places, low, high, color=_colour(index))
        if (value > 0).any():
            panel.set_yscale("log", nonpositive="mask")
        if negligible.any():
            at_foot = places[negligible], np.full(negligible.sum(), 0.02)
            foot = panel.get_xaxis_transform()
            panel.scatter(*at_foot, color=_colour(index), marker="v", s=16, transform=foot)
            panel.set_title("▼ zero, or nearly", loc="right", fontsize="small")
    panel.set_xlim(-0.5, len(names) - 0.5)
    labelled = range(0, len(names), -(-len(names) // _MOST_LEAF_LABELS))
    labels = [_plain(printable(names[index])) for index in labelled]
    panel.set_xticks(labelled, labels, rotation=30, ha="right", rotation_mode="anchor")


def _as_percent(share: float, _: object) -> str:
    return f"{100 * share:g}%"


def _labels(study: StudyFigures) -> list[str]:
    return [
        _plain(printable(name)) + (" (biased)" if estimate.bias_verdict == "biased" else "")
        for name, estimate in study.items()
    ]


def _plain(text: str) -> str:
    """Keep Matplotlib from reading text as a formula."""
    return text.replace("$", r"\$")


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def _new_figure(**options: Any) -> Any:
    """A figure that needs no window system, yet shows itself in a notebook."""
    figure = import_extra("matplotlib.figure", extra="plot", purpose="A plot").Figure(**options)
    figure._repr_png_ = _Png(figure)
    return figure


class _Png:
    """Shows a figure in a notebook without pyplot. A closure would make the figure unpicklable."""

    def __init__(self, figure: Any) -> None:
        self._figure = figure

    def __call__(self) -> bytes:
        picture = io.BytesIO()
        self._figure.savefig(picture, format="png")
        return picture.getvalue()
