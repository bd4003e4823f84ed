"""A study as a table for people: plain text for terminals, and HTML for notebooks."""

import html
import math
import textwrap

from fastopt.studies.estimate import BIASED_BELOW, Estimate, StudyFigures
from fastopt.studies.intervals import Interval

_MISSING = "n/a"
_WIDTH = 100

Section = list[list[str]]  # Rows of cells. The first is the header, and each starts with a name.


def as_text(study: StudyFigures) -> str:
    heading, *notes = (textwrap.fill(text, _WIDTH) for text in [_heading(study), *_notes(study)])
    sections = [_text_table(section) for section in _sections(study)]
    return "\n\n".join([heading, *sections, "\n".join(notes)])


def as_html(study: StudyFigures) -> str:
    heading, *notes = (f"<p>{html.escape(text)}</p>" for text in [_heading(study), *_notes(study)])
    sections = [_html_table(section) for section in _sections(study)]
    # The classes keep MathJax from reading a name with dollar signs as a formula.
    body = "".join([heading, *sections, *notes])
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def printable(name: str) -> str:
    """A name that keeps to one line and cannot steer a terminal."""
    return name if name.isprintable() else repr(name)


def _text_table(rows: Section) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in [rows[0], ["-" * width for width in widths], *rows[1:]]
    ]
    return "\n".join(lines)


def _html_table(rows: Section) -> str:
    def line(row: list[str], tag: str) -> str:
        cells = (f'<{tag} style="text-align:left">{html.escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    return f"<table><thead>{line(rows[0], 'th')}</thead><tbody>{body}</tbody></table>"


def _heading(study: StudyFigures) -> str:
    settings = study.settings
    label = f"{printable(settings['label'])}: " if settings["label"] else ""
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


def _sections(study: StudyFigures) -> list[Section]:
    versus = f"ratio to {printable(study.settings['baseline'])}"
    main = [["estimator", "mean variance", versus, "bias"]]
    rows_in_mean = study.settings.get("n_samples" if "steps" in study.settings else "batch_size")
    show_means = rows_in_mean != 1 or any(map(_lone_row_differs, study.values()))
    means = [["estimator", f"variance of a mean of {rows_in_mean}", versus]]
    norms = [["estimator", "norm variance", versus, "signal/noise"]]
    costs = [["estimator", f"final {objective_name(study)}", "time/sample", "variance x seconds"]]
    parts = [["estimator", "part", "mean variance", "norm variance"]]
    for name, found in study.items():
        shown = printable(name)
        verdict = "reference" if name == study.settings["reference"] else _verdict(found)
        main.append([shown, *map(_interval, (found.mean_variance, found.mean_variance_ratio))])
        main[-1].append(verdict)
        if found.step_variance and found.step_variance_ratio and show_means:
            means.append([shown, *map(_interval, (found.step_variance, found.step_variance_ratio))])
        norms.append([shown, *map(_interval, (found.norm_variance, found.norm_variance_ratio))])
        norms[-1].append(_number(found.signal_to_noise))
        objective = _MISSING if found.objective is None else _objective(found.objective)
        duration = _duration(found.seconds_per_sample)
        costs.append([shown, objective, duration, _number(found.variance_times_seconds)])
        for part, variances in found.parts.items():
            parts.append([shown, printable(part), *map(_interval, variances)])
    if all(found.objective is None for found in study.values()):
        costs = [[row[0], *row[2:]] for row in costs]
    return [rows for rows in (main, means, norms, costs, parts) if len(rows) > 1]


def _lone_row_differs(found: Estimate) -> bool:
    lone, measured = found.step_variance, found.mean_variance
    return lone is not None and (lone.low > measured.high or lone.high < measured.low)


def objective_name(study: StudyFigures) -> str:
    name: str = study.settings.get("objective") or "objective"
    return "ELBO" if name == "elbo" else name


def _notes(study: StudyFigures) -> list[str]:
    settings = study.settings
    notes = [
        *_misleading_winner(study),
        "Variances are those of one sample, unless headed otherwise. Brackets hold 95% intervals.",
    ]
    if settings.get("replicates") == 1:
        notes.append(
            "With one replicate, the intervals hold for this path alone. Another seed gives "
            "another path: use more replicates to allow for that."
        )
    if constant := [printable(name) for name in study if study[name].mean_variance.value == 0]:
        notes.append(f"Never varied, though a rare draw might: {', '.join(constant)}.")
    if settings["reference_kind"] is None:
        notes.append("Bias was not tested, as there is no reference. Low variance can hide it.")
    else:
        exact = settings["reference_kind"] == "exact"
        against = "the exact gradient" if exact else printable(settings["reference"])
        notes.append(f"Bias is tested against {against}; BIASED means p < {BIASED_BELOW}.")
    return notes + [f"Warning: {text}" for text in study.warnings]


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


def _verdict(estimate: Estimate) -> str:
    verdict, p_value = estimate.bias_verdict, estimate.bias_p_value
    if verdict is None or verdict == "inconclusive":
        return verdict or "not tested"
    evidence = "p < 1e-9" if p_value < 1e-9 else f"p = {p_value:.2g}"
    return f"{verdict.upper() if verdict == 'biased' else verdict} ({evidence})"


def _interval(interval: Interval) -> str:
    value, low, high = map(_number, interval)
    if math.isnan(interval.low) or interval.low == interval.high:
        return value
    return f"{value} [{low}, {high}]"


def _objective(interval: Interval) -> str:
    """Objectives often agree in their first digits, so the interval decides how many are shown."""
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
