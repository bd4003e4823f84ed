"""A study as a picture."""

import io
from typing import Any

import numpy as np

from fastopt._extras import import_extra
from fastopt.studies.estimate import StudyFigures
from fastopt.studies.report.table import objective_name, printable

_VARIANCES = {"mean_variance": "mean variance of a component", "norm_variance": "norm variance"}
# Okabe and Ito's colours, with dashes as well, so that curves stay apart for every reader.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_DASHES = ("-", "--", "-.", ":")


def draw(study: StudyFigures) -> Any:
    """A figure with a panel for each quantity."""
    along_paths = any(estimate.curves for estimate in study.values())
    titles = dict(_VARIANCES)
    if any("objective" in estimate.curves for estimate in study.values()):
        titles = {"objective": objective_name(study)} | titles
    figure = _new_figure(figsize=(3.7 * len(titles), 3.6), dpi=110, layout="constrained")
    panels = figure.subplots(1, len(titles), sharey=not along_paths)
    for panel, (quantity, title) in zip(panels, titles.items(), strict=True):
        (_draw_curves if along_paths else _draw_intervals)(panel, study, quantity)
        panel.set_title(_plain(title))
        panel.grid(alpha=0.25)
        panel.spines[["top", "right"]].set_visible(False)
    if along_paths:
        # Labels are passed by hand, since Matplotlib hides those that start with an underscore.
        columns = min(len(study), 4)
        labels, lines = _labels(study), list(panels[-1].lines)
        figure.legend(lines, labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _draw_curves(panel: Any, study: StudyFigures, quantity: str) -> None:
    curves = [estimate.curves.get(quantity) for estimate in study.values()]
    values = np.concatenate([curve.value for curve in curves if curve is not None])
    if quantity != "objective" and (values > 0).any():
        panel.set_yscale("log", nonpositive="mask")
    for index, curve in enumerate(curves):
        if curve is not None:
            marker = "o" if len(curve.steps) == 1 else None
            dashes = _DASHES[index % len(_DASHES)]
            panel.plot(curve.steps, curve.value, color=_colour(index), ls=dashes, marker=marker)
    # The lines set the range: one very wide band would flatten them all.
    panel.margins(y=0.12)
    panel.set_ylim(panel.get_ylim())
    for index, curve in enumerate(curves):
        if curve is not None:
            low, high = np.clip([curve.low, curve.high], *panel.get_ylim())
            panel.fill_between(curve.steps, low, high, color=_colour(index), alpha=0.2, lw=0)
    panel.set_xlabel("step")


def _draw_intervals(panel: Any, study: StudyFigures, quantity: str) -> None:
    intervals = [getattr(estimate, quantity) for estimate in study.values()]
    if all(interval.value > 0 for interval in intervals):
        panel.set_xscale("log")
    for index, (value, low, high) in enumerate(intervals):
        panel.plot([low, high], [index, index], color=_colour(index), marker="|")
        panel.plot(value, index, color=_colour(index), marker="o", markersize=4)
    panel.set_yticks(range(len(study)), _labels(study))
    panel.set_ylim(len(study) - 0.5, -0.5)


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
    """Notebooks learn to show figures only once pyplot is loaded. This class, unlike a closure,
    leaves the figure picklable."""

    def __init__(self, figure: Any) -> None:
        self._figure = figure

    def __call__(self) -> bytes:
        picture = io.BytesIO()
        self._figure.savefig(picture, format="png")
        return picture.getvalue()
