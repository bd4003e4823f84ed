"""What a run found, and its form as JSON."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from fastopt_bench.registry import GENERIC, LIMIT, OURS

_FORMAT = 1

STANDARD_FIGURES = ("seconds", "spread", "turns", "first_call_seconds", "extra_bytes", "error")
"""The runner's own figures. Any others came from a trial's `Report`."""


@dataclass(frozen=True)
class Verdict:
    """A target and its fate. `held` is None at an unusual size, or without the rival."""

    target: str
    measured: str
    held: bool | None
    about_speed: bool = False


@dataclass
class CaseResult:
    """Everything measured in one case.

    Attributes:
        case: The case's name at the size that was run.
        usual_case: Its name at the usual size.
        scale: The data's size over the usual one; 0 for a tiny run.
        figures: By contender, then by figure.
        skipped: Why each absent contender was left out.
        failures: The traceback of each contender, or other part, that raised.
        elapsed_seconds: How long the whole case took, set-up included.
        subject: The contender that is being measured.
        swept, size: In a sweep, the parameter that varies, and its value here.
    """

    family: str
    operation: str
    caption: str
    case: str
    usual_case: str
    device: str = "cpu"
    scale: float = 1
    bytes_moved: int | None = None
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    verdicts: list[Verdict] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)
    failures: dict[str, str] = field(default_factory=dict)
    elapsed_seconds: float = 0
    subject: str = OURS
    swept: str | None = None
    size: int | None = None

    @property
    def title(self) -> str:
        case = "" if self.case == "default" else f" {self.case}"
        return f"{self.operation}{case}{'' if self.device == 'cpu' else f' on {self.device}'}"

    @property
    def identity(self) -> tuple[str, str, str]:
        """What stays the same when the case is run again, at any scale."""
        return self.operation, self.usual_case, self.device

    @property
    def others(self) -> list[str]:
        """The contenders but the subject and the limit."""
        return [name for name in self.figures if name not in (self.subject, LIMIT)]

    def speedup(self, over: str) -> float | None:
        """How many times as fast as this contender the subject was. Over the limit, a share."""
        if self.subject not in self.figures or over not in self.figures:
            return None
        ours = self.figures[self.subject]["seconds"]
        return self.figures[over]["seconds"] / ours if ours else None

    def fastest_rival(self) -> tuple[float, str] | None:
        """The least speed-up over a contender that is not our own, and that contender's name."""
        # On a card, `generic` is unfused CuPy: what a user would otherwise write.
        own = (self.subject,) if self.device == "cuda" else (self.subject, GENERIC)
        rivals = [name for name in self.others if self.subject != OURS or not name.startswith(own)]
        return min(((s, name) for name in rivals if (s := self.speedup(over=name))), default=None)

    def bandwidth(self, contender: str) -> float | None:
        """GB/s, counting only the bytes that the operation has to move."""
        seconds = self.figures[contender]["seconds"]
        return self.bytes_moved / seconds / 1e9 if self.bytes_moved and seconds else None


@dataclass(frozen=True)
class Conditions:
    """Where, when and how a run was made."""

    command: str
    date: str
    hardware: dict[str, str]
    versions: dict[str, str]


@dataclass
class Results:
    """The cases of one run, or of several."""

    conditions: list[Conditions]
    cases: list[CaseResult]


def save(results: Results, path: Path) -> None:
    tree = {"format": _FORMAT, **asdict(results)}
    for case in tree["cases"]:
        for figures in case["figures"].values():
            # JSON has no NaN or infinity, but `float` reads their names.
            figures.update({k: str(v) for k, v in figures.items() if not math.isfinite(v)})
    text = json.dumps(tree, indent=1, ensure_ascii=False, allow_nan=False)
    path.write_text(text + "\n", encoding="utf-8")


def load(paths: Sequence[Path]) -> Results:
    """Merge saved runs. A case that was run again keeps its place and takes its later figures."""
    conditions: list[Conditions] = []
    cases: dict[object, CaseResult] = {}
    for path in paths:
        try:
            tree = json.loads(path.read_text(encoding="utf-8"))
            if tree["format"] != _FORMAT:
                raise ValueError(f"it has format {tree['format']}, not {_FORMAT}")
            conditions += [Conditions(**entry) for entry in tree["conditions"]]
            for case in map(_case_from, tree["cases"]):
                cases[case.identity, case.scale] = case
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is not a saved benchmark: {error}") from error
    return Results(conditions, list(cases.values()))


def _case_from(entry: dict[str, Any]) -> CaseResult:
    figures = {
        contender: {name: float(value) for name, value in values.items()}
        for contender, values in entry["figures"].items()
    }
    verdicts = [Verdict(**verdict) for verdict in entry["verdicts"]]
    return CaseResult(**{**entry, "figures": figures, "verdicts": verdicts})
