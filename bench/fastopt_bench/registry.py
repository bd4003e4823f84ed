"""How an operation tells the benchmark what to time, against whom, and to what target.

Decorate a function with `@operation`, in any module of `operations` or in a user's file. It is
called once for each case, with the case's parameters, and returns the `Contest` to hold.
docs/benchmarking.md has an example.

Each contender is a function that does its set-up, untimed, and returns a `Trial`. Give each its own
copy of whatever it writes. Import heavy packages inside it, since every module is imported on
every run. Targets are in `targets`, limits in `limits`, and arrays in `data`.
"""

import importlib
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from fastopt_bench import operations

OURS, GENERIC, LIMIT, BASELINE = "fastopt", "generic", "limit", "fastopt baseline"
SUBJECT = "the subject"
"""In a target, whoever is being measured: fastopt, or else a user's kernel."""

Figures = Mapping[str, Mapping[str, float]]
"""Each contender's figures, by its name and then the figure's."""


class Target(Protocol):
    """A claim about a case."""

    def describe(self) -> str:
        """The claim in a few words."""

    def judge(self, figures: Figures) -> tuple[str, bool]:
        """What was measured, and whether the claim holds. A missing figure is a `KeyError`."""


@dataclass(frozen=True)
class Size:
    """A parameter that `--scale` multiplies, and that `--tiny` and the tests shrink.

    Attributes:
        usual: The value at which the targets are judged.
        tiny: A value at which every contender runs in a moment.
        power: The data grow as this power of the size: 2 for the side of a square matrix, or for
            each of two sizes that grow together; 0 for what must shrink but never grow, such as
            a number of epochs. `--scale 10` then always means ten times the data.
    """

    usual: int
    tiny: int = 64
    power: int = 1

    def scaled(self, scale: float) -> int:
        """The value at which the data are `scale` times as large."""
        if self.power == 0:
            return self.usual
        return max(1, round(self.usual * float(scale ** (1 / self.power))))


class Case:
    """One setting of an operation's parameters, named after them, as in `n=1e6 dtype=float32`.

    Args:
        targets: What should hold here.
        long: Run only with `--long`. Any other case should take about two seconds.
        once: Call each contender a single time, with no warm-up: for counts and training runs.
        parameters: Passed to the operation, each `Size` as an integer. A case with
            `device="cuda"` runs under `--device cuda`, and the others only without it.

    Attributes:
        swept: In a sweep, the parameter that varies.
    """

    def __init__(
        self, *targets: Target, long: bool = False, once: bool = False, **parameters: object
    ) -> None:
        for target in targets:
            if not hasattr(target, "judge"):
                raise TypeError(f"{target} is no target; name a parameter, as in Case(n=1000)")
        self.targets = targets
        self.swept: str | None = None
        self.long = long
        self.once = once
        self.parameters = parameters

    @property
    def device(self) -> str:
        return str(self.parameters.get("device", "cpu"))

    def arguments(self, scale: float = 1, tiny: bool = False) -> dict[str, object]:
        """The parameters, with each size resolved."""
        return {
            name: (value.tiny if tiny else value.scaled(scale))
            if isinstance(value, Size)
            else value
            for name, value in self.parameters.items()
        }

    def name(self, scale: float = 1, tiny: bool = False) -> str:
        """The label in tables, which `-k` searches."""
        arguments = self.arguments(scale, tiny)
        arguments.pop("device", None)
        return " ".join(f"{key}={_brief(value)}" for key, value in arguments.items()) or "default"


@dataclass(frozen=True)
class Report:
    """What a trial's `run` returns when the clock around it is not the whole story.

    Attributes:
        seconds: Replaces the measured time: say, time an iteration outside the objective.
        figures: Named numbers for the table and for `AtMost`: an evaluation count, a loss.
        value: The result, to be compared with the contest's `exact`.
    """

    seconds: float | None = None
    figures: Mapping[str, float] = field(default_factory=dict)
    value: Any = None


@dataclass(frozen=True)
class Trial:
    """A contender, ready to be timed.

    Attributes:
        run: The timed call, made many times over. On the CPU it must finish its work before it
            returns, which JAX does only if told to. It may return a `Report`.
        result: Gives the outcome of the first call, if `run` writes it instead of returning it: a
            number, an array or tensor, or a list or tuple of those.
        reset: Called, untimed, before every call of `run`.
        close: Called at the end, whatever happens, to stop workers and the like.
    """

    run: Callable[[], Any]
    result: Callable[[], Any] | None = None
    reset: Callable[[], object] | None = None
    close: Callable[[], object] | None = None

    def __post_init__(self) -> None:
        _check_functions(self, "run", "result", "reset", "close")


@dataclass(frozen=True)
class Rival:
    """Another contender, ours or not. It is skipped if a module that it `needs` is missing."""

    name: str
    prepare: Callable[[], Trial]
    needs: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_functions(self, "prepare")
        _check_list(self, "needs", str)


@dataclass(frozen=True)
class Sweep:
    """One pass over arrays of `n` elements each.

    Attributes:
        reads: How many arrays are only read.
        updates: How many are read and written back.
        writes: How many are only written.
    """

    n: int
    reads: int = 0
    updates: int = 0
    writes: int = 0

    @property
    def arrays(self) -> int:
        return self.reads + self.updates + self.writes

    @property
    def elements_moved(self) -> int:
        return self.n * (self.reads + 2 * self.updates + self.writes)


@dataclass(frozen=True)
class Limit:
    """A contender that only moves an operation's bytes. `limits.byte_limit` makes one."""

    prepare: Callable[[], Trial]
    bytes_moved: int


@dataclass(frozen=True)
class Contest:
    """Everyone who takes part in one case.

    Attributes:
        ours: The call to measure. It is named "fastopt" or, in a user's file, after the operation.
        rivals: The others. One whose name starts with "fastopt" is shown as a variant of ours.
        generic: Also time `ours` on the generic back end, which on a card is unfused CuPy.
        limit: The byte limit, named "limit". Its byte count gives everyone's GB/s.
        exact: Computes in float64 what the first call should give, in the form of its result.
        needs: Modules without which the whole case is skipped.
    """

    ours: Callable[[], Trial]
    rivals: Sequence[Rival] = ()
    generic: bool = False
    limit: Limit | None = None
    exact: Callable[[], Any] | None = None
    needs: Sequence[str] = ()

    def __post_init__(self) -> None:
        _check_functions(self, "ours", "exact")
        _check_list(self, "rivals", Rival)
        _check_list(self, "needs", str)
        if not isinstance(self.limit, Limit | None):
            raise _wrong_type(self, "limit", "made by byte_limit(Sweep(...), dtype=...)")


@dataclass(frozen=True)
class Operation:
    """A function that builds contests, its cases, and the name of the contests' `ours`."""

    name: str
    family: str
    caption: str
    build: Callable[..., Contest]
    cases: Sequence[Case]
    subject: str = OURS


def operation(*cases: Case) -> Callable[[Callable[..., Contest]], Operation]:
    """Register the decorated function, under its own name, with these cases."""
    if not cases or not all(isinstance(case, Case) for case in cases):
        raise TypeError("operation takes one or more cases, as in @operation(Case(n=Size(1000)))")

    def register(build: Callable[..., Contest]) -> Operation:
        family = build.__module__.rpartition(".")[2]
        caption = (build.__doc__ or "").strip().partition("\n")[0]
        return Operation(build.__name__, family, caption, build, cases)

    return register


def discover() -> dict[str, Operation]:
    """Every operation by name, family by family. Modules named `_…` are helpers."""
    found: dict[str, Operation] = {}
    for family in sorted(module.name for module in pkgutil.iter_modules(operations.__path__)):
        if not family.startswith("_"):
            for item in vars(load_family(family)).values():
                if isinstance(item, Operation) and found.setdefault(item.name, item) is not item:
                    raise ValueError(f"two operations are named {item.name!r}")
    return found


def load_family(family: str) -> ModuleType:
    return importlib.import_module(f"{operations.__name__}.{family}")


def _check_functions(record: object, *names: str) -> None:
    for name in names:
        if (value := getattr(record, name)) is not None and not callable(value):
            raise _wrong_type(record, name, "a function of no arguments, such as a lambda")


def _check_list(record: object, name: str, kind: type) -> None:
    items = getattr(record, name)
    if not (isinstance(items, list | tuple) and all(isinstance(item, kind) for item in items)):
        raise _wrong_type(record, name, f"a list of {kind.__name__}")


def _wrong_type(record: object, name: str, wanted: str) -> TypeError:
    found = type(getattr(record, name)).__name__
    return TypeError(f"{type(record).__name__}'s {name} must be {wanted}; got {found}")


def _brief(value: object) -> str:
    """Write large round integers as people say them: 3e7, but 1990."""
    if isinstance(value, int) and value >= 10_000:
        mantissa, _, exponent = f"{value:.1e}".partition("e")
        if float(f"{mantissa}e{exponent}") == value:
            return f"{mantissa.removesuffix('.0')}e{int(exponent)}"
    return str(value)
