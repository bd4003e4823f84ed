"""Finding the problem that a command line names: a built-in one, or one in the user's file."""

import importlib.util
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from fastopt import studies
from fastopt._workers.errors import describe
from fastopt.cli.counts import read_counts
from fastopt.studies.plan import Estimators, Reference

_TOYS = {"one-jump": studies.OneJump, "oblique-jump": studies.ObliqueJump}
BUILT_IN = ("change-point", *_TOYS)
# No worker can import this name, so the file's functions are sent by value, even to other machines.
_MODULE_NAME = "_fastopt_problem"


class StudyProblem(NamedTuple):
    """The arguments of a study that the problem decides."""

    label: str
    x0: Any
    estimators: Estimators
    batched: bool
    reference: Reference
    objective: Callable[[Any], Any] | None
    maximize: bool


def load_problem(
    name: str, counts: str | None, column: str | None, stride: int | None, per_sample: bool
) -> StudyProblem:
    """The problem of this name. The other arguments are the options of the command."""
    if column is not None and counts is None:
        raise ValueError("--column picks a column of the file given as --counts, which is missing")
    if name == "change-point":
        return _read(*_change_point(counts, column, stride or 1), per_sample)
    if counts is not None or stride is not None:
        raise ValueError(f"--counts and --stride are for the problem change-point, not {name}")
    if name in _TOYS:
        return _read(name, _TOYS[name](), per_sample)
    file, _, attribute = name.rpartition(":")
    if not (file.endswith(".py") and attribute):
        raise ValueError(
            f"there is no problem {name!r}; give one of {', '.join(BUILT_IN)}, or FILE.py:NAME. "
            "A file of counts goes after --counts"
        )
    path = Path(file).expanduser()
    return _read(f"{path.name}:{attribute}", _from_file(path, attribute), per_sample)


def _change_point(path: str | None, column: str | None, stride: int) -> tuple[str, Any]:
    counts = studies.coal_disasters().tolist() if path is None else read_counts(Path(path), column)
    source = "the coal disasters" if path is None else Path(path).name
    facts = f"{len(counts)} counts, sum {sum(counts)}" + (f", stride {stride}" * (stride > 1))
    return f"Change point in {source} ({facts})", studies.ChangePoint(counts, stride=stride)


def _from_file(path: Path, attribute: str) -> Any:
    spec = importlib.util.spec_from_file_location(_MODULE_NAME, path.resolve())
    if not path.is_file() or spec is None or spec.loader is None:
        raise FileNotFoundError(f"there is no file {path}")
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.resolve().parent))  # As for a script, so that its imports work.
    with _blamed_on(path):
        spec.loader.exec_module(module)
    if not hasattr(module, attribute):
        raise ValueError(f"{path} defines nothing named {attribute!r}")
    found = getattr(module, attribute)
    if isinstance(found, type) or (callable(found) and not hasattr(found, "x0")):
        with _blamed_on(path):
            return found()
    return found


@contextmanager
def _blamed_on(path: Path) -> Iterator[None]:
    """Report a failure in the user's code with its line, in place of a traceback."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path.resolve())]
        place = f"{path}, line {lines[-1]}" if lines else str(path)
        raise ValueError(f"{place}: {describe(error)}") from error


def _read(label: str, source: Any, per_sample: bool) -> StudyProblem:
    def field(name: str) -> Any:
        return source.get(name) if isinstance(source, Mapping) else getattr(source, name, None)

    batched = not per_sample and field("batched_estimators") is not None
    estimators = field("batched_estimators" if batched else "estimators")
    if estimators is None or field("x0") is None:
        missing = "estimators" if estimators is None else "x0"
        raise ValueError(
            f"{label} has no {missing}; it needs x0, and estimators as {{name: grad(x, rng)}}"
        )
    if not isinstance(estimators, Mapping):
        raise TypeError(f"the estimators of {label} must be a dict of functions by name")
    elbo, maximize = field("elbo"), field("maximize")
    return StudyProblem(
        label,
        field("x0"),
        estimators,
        batched,
        reference=field("gradient") if field("reference") is None else field("reference"),
        objective=field("objective") if elbo is None else elbo,
        maximize=elbo is not None if maximize is None else maximize,
    )
