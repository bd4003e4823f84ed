"""Which cases a command line asks for."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from fastopt_bench.overrides import Overrides
from fastopt_bench.registry import Case, Operation, Size
from fastopt_bench.results import CaseResult
from fastopt_bench.units import count_from

HEADLINE = (
    "adam_step n=1000",
    "adam_step n=1e6",
    "adam_step n=3e7",
    "adamw_many tensors=200 spacing=geometric",
    "gradient_stats k=16 n=1e6",
    "bfgs_update n=1000",
    "lbfgs_product m=10 n=1e5",
    "minimize_iteration n=1e5 iterations=25",
)
"""The titles of a first look. With their compilation, they should take about a minute."""


class Run(NamedTuple):
    """A case to run, with `scale` times its usual data."""

    operation: Operation
    case: Case
    scale: float = 1


@dataclass(frozen=True)
class Selection:
    """What to run.

    Attributes:
        names: Operations or families; if none, all.
        text: Words that a case's title must hold. A size, such as `n=1e3`, is matched by its value.
        headline: Take only the headline cases.
    """

    names: Sequence[str] = ()
    text: str = ""
    overrides: Overrides = field(default_factory=lambda: Overrides({}))
    headline: bool = False

    def cases(
        self, operations: Mapping[str, Operation], *, device: str, long: bool, scale: float = 1
    ) -> list[Run]:
        """The cases to run. Asking for none, or for an unknown name, is a `ValueError`."""
        known = {*operations, *(operation.family for operation in operations.values())}
        for name in self.names:
            if name not in known:
                raise ValueError(
                    f"there is no operation or family {name!r}; {_advice(name, known)}"
                )
        chosen: list[Run] = []
        hints = []
        for operation in operations.values():
            cases = [
                case
                for case in operation.cases
                if case.device == device
                and self._wants(operation.family, operation.name, case.name())
                and not (self.headline and self._sets_a_side(case))
            ]
            if cases and not long and not (cases := [case for case in cases if not case.long]):
                hints.append("they need --long")
            if cases and self.overrides.values:
                try:
                    cases = self.overrides.cases(operation, cases)
                except ValueError as misfit:
                    if operation.name in self.names:
                        raise
                    hints.append(str(misfit))
                    continue
            chosen += [Run(operation, case, scale) for case in cases]
        if not chosen:
            unmatched = f"no title holds {self.text!r}; " if self.text else ""
            hint = hints[0] if hints else f"{unmatched}--list shows them all"
            raise ValueError(f"no {device} case is selected; {hint}")
        return chosen

    def saved(self, results: Sequence[CaseResult]) -> list[CaseResult]:
        """The saved cases to show."""
        chosen = [r for r in results if self._wants(r.family, r.operation, r.usual_case)]
        if not chosen:
            raise ValueError("no saved case is selected")
        return chosen

    def _sets_a_side(self, case: Case) -> bool:
        """Whether `--set` would size a matrix by its side: n=1e6 is meant for the vectors."""
        sizes = [case.parameters.get(name) for name in self.overrides.values]
        return any(isinstance(size, Size) and size.power > 1 for size in sizes)

    def _wants(self, family: str, operation: str, case: str) -> bool:
        title = f"{operation} {case}"
        if self.headline and title not in HEADLINE:
            return False
        named = not self.names or family in self.names or operation in self.names
        return named and all(_holds(title, word) for word in self.text.split())


def _advice(name: str, known: Collection[str]) -> str:
    if "=" in name:
        return f"to change a parameter, write --set {name}"
    if Path(f"{name}.py").is_file():
        return f"to time your file, write {name}.py"
    near = sorted(other for other in known if name in other)
    near = near or difflib.get_close_matches(name, known)
    return f"did you mean {', '.join(near)}?" if near else "--list shows them all"


def _holds(title: str, word: str) -> bool:
    if size := _size(word):
        return size in map(_size, title.split())
    return word in title


def _size(word: str) -> tuple[str, int] | None:
    name, _, value = word.partition("=")
    with suppress(ValueError):
        return name, count_from(value)
    return None
