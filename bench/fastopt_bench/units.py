"""Figures as people read them. A missing one is an empty string."""

from collections.abc import Mapping

from fastopt_bench.results import STANDARD_FIGURES


def count_from(text: str) -> int:
    """A positive whole number, written as 12345 or 1e6; or else a `ValueError`."""
    value = float(text)
    if not (value >= 1 and value.is_integer()):
        raise ValueError(f"{text} is not a count")
    return int(value)


def number(value: float | None) -> str:
    """Three significant digits, but whole numbers in full."""
    if value is None:
        return ""
    return f"{value:.0f}" if 99.95 <= abs(value) < 1e7 else f"{value:.3g}"


def duration(seconds: float | None) -> str:
    return _with_unit(seconds, {"s": 1, "ms": 1e-3, "µs": 1e-6})


def size(count: float | None) -> str:
    return _with_unit(count, {"GB": 1e9, "MB": 1e6, "kB": 1e3, "B": 1})


def ratio(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.2f}×" if value < 10 else f"{value:.0f}×"


def share(value: float | None) -> str:
    return "" if value is None else f"{value:.0%}"


def error(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:.0e}".replace("e-0", "e-") if value else "0"


def median_time(figures: Mapping[str, float]) -> str:
    spread = f" ±{figures['spread']:.0%}" if "spread" in figures else ""
    return duration(figures["seconds"]) + spread


def reported(figures: Mapping[str, float]) -> str:
    """The figures that a trial gave itself, as in "evaluations 412, loss 69.1"."""
    return ", ".join(
        f"{name.replace('_', ' ')} {number(value)}"
        for name, value in figures.items()
        if name not in STANDARD_FIGURES
    )


def _with_unit(value: float | None, units: Mapping[str, float]) -> str:
    if value is None:
        return ""
    name = next((name for name, unit in units.items() if value >= 0.9995 * unit), list(units)[-1])
    return f"{number(value / units[name])} {name}"
