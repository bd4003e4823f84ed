"""A study as a table for people: plain text for terminals, and HTML for notebooks."""

import html
import math
import textwrap
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from fastopt.studies.estimate import BIASED_BELOW, Estimate, StudyFigures
from fastopt.studies.intervals import Interval

_MISSING = "n/a"
_WIDTH = 100
_MOST_LEAVES = 20

Rows = list[list[str]]  # Of cells. The first is the header, and each starts with a name.


class _Section(NamedTuple):
    rows: Rows
    legend: list[str]


class _Column(NamedTuple):
    title: str
    meaning: str
    cell: Callable[[Estimate], str]


def as_text(study: StudyFigures) -> str:
    blocks = [_wrapped([_heading(study)])]
    for rows, legend in _sections(study):
        blocks.append(f"{_text_table(rows)}\n{_wrapped(legend, indent='  ')}")
    return "\n\n".join([*blocks, _wrapped(_notes(study))])


def as_html(study: StudyFigures) -> str:
    blocks = [_paragraph([_heading(study)])]
    blocks += [_html_table(rows) + _paragraph(legend) for rows, legend in _sections(study)]
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    body = "".join([*blocks, _paragraph(_notes(study))])
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _wrapped(texts: list[str], indent: str = "") -> str:
    return "\n".join(
        textwrap.fill(text, _WIDTH, initial_indent=indent, subsequent_indent=2 * indent)
        for text in texts
    )


def _paragraph(texts: list[str]) -> str:
    return f"<p>{'<br>'.join(map(html.escape, texts))}</p>"


def printable(name: str) -> str:
    """A name that keeps to one line and cannot steer a terminal."""
    return name if name.isprintable() else repr(name)


def _text_table(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in [rows[0], ["-" * width for width in widths], *rows[1:]]
    ]
    return "\n".join(lines)


def _html_table(rows: Rows) -> str:
    def line(row: list[str], tag: str) -> str:
        cells = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _heading(study: StudyFigures) -> str:
    settings = study.settings
    label = f"{printable(settings['label'])}: " if settings["label"] else ""
    if "records" in settings:
        return (
            f"{label}{settings['n_samples']:,} samples at each of "
            f"{_counted(settings['records'], 'recorded point')}, averaged; seed {study.seed}."
        )
    if "steps" not in settings:
        return f"{label}{settings['n_samples']:,} samples at one point, seed {study.seed}."
    drive = settings["drive"]
    paths = "each on its own path" if drive is None else f"all on the path of {printable(drive)}"
    return (
        f"{label}{_counted(settings['replicates'], 'replicate')} of "
        f"{_counted(settings['steps'], 'Adam step')}, {paths}; lr {settings['lr']}, "
        f"{_counted(settings['n_samples'], 'sample')} for a step and "
        f"{settings['n_variance_samples']:,} for its variance, seed {study.seed}."
    )


def _sections(study: StudyFigures) -> Iterator[_Section]:
    for columns in _columns(study):
        rows = [[printable(name), *(each.cell(study[name]) for each in columns)] for name in study]
        legend = [f"{each.title}: {each.meaning}" for each in columns]
        yield _Section([["estimator", *(each.title for each in columns)], *rows], legend)
    if parts := [
        [printable(name), printable(part), *map(_interval, variances)]
        for name, found in study.items()
        for part, variances in found.parts.items()
    ]:
        header = ["estimator", "part", "mean variance", "norm variance"]
        yield _Section([header, *parts], ["part: one of the named terms that add up to a sample"])
    if any(found.leaves for found in study.values()):
        yield _leaves(study)


def _columns(study: StudyFigures) -> Iterator[list[_Column]]:
    """Those of each table that has a row for each estimator."""
    settings, baseline = study.settings, printable(study.settings["baseline"])

    def column(title: str, meaning: str, field: str) -> _Column:
        return _Column(title, meaning, lambda found: _interval(getattr(found, field)))

    def variance(title: str, meaning: str, field: str) -> list[_Column]:
        divided = f"the {title} divided by that of {baseline}"
        ratio = column(f"ratio to {baseline}", divided, f"{field}_ratio")
        return [column(title, meaning, field), ratio]

    meaning = "how much a component varies from sample to sample, averaged over the components"
    bias = _Column("bias", _bias_meaning(study), partial(_bias, study))
    yield [*variance("mean variance", meaning, "mean_variance"), bias]

    rows = settings.get("n_samples" if "steps" in settings else "batch_size")
    measured = all(found.step_variance_ratio for found in study.values())
    if measured and (rows != 1 or any(map(_lone_row_differs, study.values()))):
        meaning = "the mean variance of a batch's mean, whose rows may depend on each other"
        yield variance(f"variance of a mean of {rows}", meaning, "step_variance")

    meaning = "how many samples must be averaged for the noise to be as small as the signal"
    noise_scale = column("noise scale", meaning, "noise_scale")
    meaning = "how much a sample's length varies, whatever its direction"
    yield [*variance("norm variance", meaning, "norm_variance"), noise_scale]

    costs = [
        _Column(
            "time/sample",
            "the time that one sample takes to draw",
            lambda found: _duration(found.seconds_per_sample),
        ),
        _Column(
            "variance x seconds",
            "the mean variance that is left after averaging samples for one second",
            lambda found: _number(found.variance_times_seconds),
        ),
    ]
    if any(found.objective for found in study.values()):
        title = f"final {objective_name(study)}"
        meaning = "its value at the end of the estimator's own path, averaged over the replicates"
        costs.insert(0, _Column(title, meaning, lambda found: _objective(found.objective)))
    yield costs


def _bias_meaning(study: StudyFigures) -> str:
    settings = study.settings
    if settings["reference_kind"] is None:
        return "it takes a reference to test. A low variance can hide a bias"
    exact = settings["reference_kind"] == "exact"
    against = "the exact gradient" if exact else f"that of {printable(settings['reference'])}"
    return f"the distance of the mean from {against}, as a share of its length"


def _leaves(study: StudyFigures) -> _Section:
    """Those with the largest shares of any estimator's variance, in the tree's order."""
    leaves = next(iter(study.values())).leaves

    def largest_share(name: str) -> float:
        return max(
            (
                leaf.mean_variance.value * leaf.size / found.mean_variance.value
                for found in study.values()
                if (leaf := found.leaves[name]).mean_variance.value > 0
            ),
            default=0.0,
        )

    shown = set(sorted(leaves, key=largest_share, reverse=True)[:_MOST_LEAVES])
    rows = [["leaf", "size", *map(printable, study)]]
    for name, leaf in leaves.items():
        if name in shown:
            values = (_number(found.leaves[name].mean_variance.value) for found in study.values())
            rows.append([printable(name), f"{leaf.size:,}", *values])
    legend = ["leaf: an array of x, with its number of components and each mean variance in it"]
    if len(shown) < len(leaves):
        legend.append(f'{len(leaves) - len(shown):,} with less variance are in table="leaves"')
    return _Section(rows, legend)


def _lone_row_differs(found: Estimate) -> bool:
    lone, measured = found.step_variance, found.mean_variance
    return lone is not None and (lone.low > measured.high or lone.high < measured.low)


def objective_name(study: StudyFigures) -> str:
    name: str = study.settings.get("objective") or "objective"
    return "ELBO" if name == "elbo" else name


def _notes(study: StudyFigures) -> list[str]:
    settings = study.settings
    notes = [*_misleading_winner(study), "Brackets hold 95% intervals."]
    if settings.get("replicates") == 1:
        notes.append(
            "With one replicate, the intervals hold for this path alone. Another seed gives "
            "another path: use more replicates to allow for that."
        )
    if constant := [printable(name) for name in study if study[name].mean_variance.value == 0]:
        notes.append(f"Never varied, though a rare draw might: {', '.join(constant)}.")
    if settings["reference_kind"] is not None:
        notes.append('"At most" is how large a bias could have hidden in the noise.')
    if any(found.bias_verdict == "biased" for found in study.values()):
        notes.append(_what_biased_means(study))
    return notes + [f"Warning: {text}" for text in study.warnings]


def _what_biased_means(study: StudyFigures) -> str:
    """No test can see a draw that never came up, so this says how rare one would have to be."""
    settings = study.settings
    if "steps" in settings:
        n = settings["n_variance_samples"] * settings["steps"] * settings["replicates"]
    else:
        n = settings["n_samples"] * settings.get("records", 1)
    # A draw of this chance is missed n times running as often as the test may be wrong.
    chance = -math.expm1(math.log(BIASED_BELOW) / n)
    return (
        f"BIASED means that the samples' mean is off (p < {BIASED_BELOW}). "
        f"{_counted(n, 'independent sample')} can miss draws as rare as 1 in {1 / chance:,.0f}, "
        "and large enough ones would make up for it."
    )


def _misleading_winner(study: StudyFigures) -> list[str]:
    """A sentence for the case that a ranking by variance alone gets wrong."""
    measured = [name for name in study if not math.isnan(study[name].mean_variance.value)]
    ranked = sorted(measured, key=lambda name: study[name].mean_variance.value)
    suspect = {"biased": "it is BIASED", "inconclusive": "its bias test is inconclusive"}
    sound = [name for name in ranked if study[name].bias_verdict not in suspect]
    if not sound or sound[0] == ranked[0]:
        return []
    winner, best = printable(ranked[0]), printable(sound[0])
    flaw = suspect[str(study[ranked[0]].bias_verdict)]
    return [f"Lowest mean variance: {winner}, but {flaw}. Lowest with no bias found: {best}."]


def _bias(study: StudyFigures, estimate: Estimate) -> str:
    verdict, size = estimate.bias_verdict, estimate.relative_bias
    if verdict is None:
        return "not tested" if study.settings["reference_kind"] is None else "reference"
    word = verdict.upper() if verdict == "biased" else verdict
    # Beside a reference of length zero, a bias has no relative size.
    if size is None or not math.isfinite(size.value):
        return word
    if verdict == "biased" and size.low != 0:
        return f"{word} by {_interval(size, _percent)}"
    # One component may prove a bias whose length is lost in the noise of the others.
    link = " by" if verdict == "biased" else ","
    return f"{word}{link} at most {_percent(size.high)}" if math.isfinite(size.high) else word


def _percent(share: float) -> str:
    return f"{_number(100 * share)}%" if share < 10 else f"{100 * share:,.0f}%"


def _interval(interval: Interval, shown: Callable[[float], str] | None = None) -> str:
    value, low, high = map(shown or _number, interval)
    if math.isnan(interval.low) or interval.low == interval.high:
        return value
    return f"{value} [{low}, {high}]"


def _objective(interval: Interval | None) -> str:
    """Objectives often agree in their first digits, so the interval decides how many are shown."""
    if interval is None:
        return _MISSING
    width = interval.high - interval.low
    if not (0 < width < math.inf and interval.value):
        return f"{interval.value:.6g}"
    digits = min(max(math.floor(math.log10(abs(interval.value) / width)) + 3, 4), 12)
    return "{:.{n}g} [{:.{n}g}, {:.{n}g}]".format(*interval, n=digits)


def _number(value: float) -> str:
    if math.isnan(value):
        return _MISSING
    mantissa, _, exponent = f"{value:.3g}".partition("e")
    return f"{mantissa}e{int(exponent)}" if exponent else mantissa


def _duration(seconds: float) -> str:
    scales = ((1.0, "s"), (1e-3, "ms"), (1e-6, "us"))
    scale, unit = next((pair for pair in scales if seconds >= pair[0]), (1e-9, "ns"))
    return f"{_number(seconds / scale)} {unit}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
