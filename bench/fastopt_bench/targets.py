"""Targets, declared beside a case and judged on its figures.

A figure is "seconds", "extra_bytes", "error", "first_call_seconds", or any name in a `Report`.

==========================================  ==================================================
5 times as fast as PyTorch                  `Speedup(5, over="torch")`
twice the faster of two rivals              `Speedup(2, over=["copt", "pyproximal"])`
the same for another contender of ours      `Speedup(1.3, over="torch", of="fastopt torch")`
90% of the byte limit                       `ShareOfLimit(0.9)`
never more than 20% behind BLAS             `AtMost("seconds", 1.2, times="blas")`
1.15 times SciPy's evaluations at most      `AtMost("evaluations", 1.15, times="scipy")`
a loss below 75                             `AtMost("loss", 75)`
a loss that stays finite                    `Finite("loss", of="fastopt limited")`
==========================================  ==================================================
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from fastopt_bench import units
from fastopt_bench.registry import LIMIT, SUBJECT, Figures


@dataclass(frozen=True)
class Speedup:
    """At least `factor` times as fast as a rival, or as the fastest of several."""

    factor: float
    over: str | Sequence[str]
    of: str = SUBJECT

    @property
    def rivals(self) -> Sequence[str]:
        return [self.over] if isinstance(self.over, str) else self.over

    def describe(self) -> str:
        fastest = "the fastest of " if len(self.rivals) > 1 else ""
        return f"{_subject(self.of)}at least {self.factor:g}× {fastest}{', '.join(self.rivals)}"

    def judge(self, figures: Figures) -> tuple[str, bool]:
        fastest = min(figures[rival]["seconds"] for rival in self.rivals)
        ratio = fastest / figures[self.of]["seconds"]
        return f"{ratio:.2f}×", ratio >= self.factor


@dataclass(frozen=True)
class ShareOfLimit:
    """At least this share of the speed of a loop that only moves the same bytes."""

    share: float

    def describe(self) -> str:
        return f"at least {self.share:.0%} of the byte limit"

    def judge(self, figures: Figures) -> tuple[str, bool]:
        share = figures[LIMIT]["seconds"] / figures[SUBJECT]["seconds"]
        return f"{share:.1%}", share >= self.share


@dataclass(frozen=True)
class AtMost:
    """An upper bound on a figure, as it stands or as a multiple of another contender's."""

    figure: str
    bound: float
    times: str | None = None
    of: str = SUBJECT

    def describe(self) -> str:
        bound = f"{self.bound:g}× {self.times}" if self.times else self._shown(self.bound)
        return f"{_subject(self.of)}{_noun(self.figure)} at most {bound}"

    def judge(self, figures: Figures) -> tuple[str, bool]:
        value = figures[self.of][self.figure]
        if self.times is None:
            return self._shown(value), value <= self.bound
        other = figures[self.times][self.figure]
        ratio = f"{value / other:.2f}×" if other else f"{value:.4g} against 0"
        return ratio, value <= self.bound * other

    def _shown(self, value: float) -> str:
        return units.size(value) if self.figure == "extra_bytes" else f"{value:.4g}"


@dataclass(frozen=True)
class Finite:
    """A figure that must be neither infinite nor NaN."""

    figure: str
    of: str = SUBJECT

    def describe(self) -> str:
        return f"{_subject(self.of)}{_noun(self.figure)} is finite"

    def judge(self, figures: Figures) -> tuple[str, bool]:
        value = figures[self.of][self.figure]
        return f"{value:.4g}", math.isfinite(value)


def _subject(contender: str) -> str:
    return "" if contender == SUBJECT else f"{contender}: "


def _noun(figure: str) -> str:
    return {"seconds": "time", "extra_bytes": "extra memory"}.get(figure, figure.replace("_", " "))
