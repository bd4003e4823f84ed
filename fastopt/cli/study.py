"""`fastopt study`: compare a problem's gradient estimators, and print or save the result."""

import argparse
import contextlib
import math
import os
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fastopt import _checks, studies
from fastopt._extras import import_extra
from fastopt.cli.problems import BUILT_IN, StudyProblem, load_problem
from fastopt.stochastic.layout import Layout
from fastopt.studies.report.export import tables_of

_CONNECT_SECONDS = 10.0
# Rows are nearly free for the built-in problems, and 16 a step miss the change point's tails.
_BUILT_IN_VARIANCE_SAMPLES = 256
_PATH_DEFAULTS: dict[str, Any] = {
    "steps": 1000,
    "lr": 0.02,
    "samples": 1,
    "variance_samples": None,
    "replicates": 8,
    "drive": None,
}


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "study",
        help="compare gradient estimators by variance, bias and cost",
        description="Fit a model by Adam with each of its gradient estimators, and compare their "
        "variances, bias and cost. By default the model is a change point in the yearly counts of "
        "British coal-mine disasters.",
    )
    parser.set_defaults(run=run)
    _add_problem_options(parser.add_argument_group("what to study").add_argument)
    _add_path_options(parser.add_argument_group("Adam's paths").add_argument)
    _add_running_options(parser.add_argument_group("running and saving").add_argument)


def _add_problem_options(add: Callable[..., Any]) -> None:
    add(
        "problem",
        nargs="?",
        default="change-point",
        help=f"{', '.join(BUILT_IN)}, or FILE.py:NAME for your own: an object or dict with x0 and "
        "estimators, or a function that returns one (default: %(default)s)",
    )
    add("--counts", metavar="CSV", help="change-point: use these counts, not the coal disasters")
    add("--column", metavar="NAME", help="the column of --counts, by name or from 1")
    add("--stride", type=_whole(1), metavar="N", help="change-point: observe every Nth count")
    add("--estimators", metavar="A,B", help="study only these")
    add("--baseline", metavar="NAME", help="divide variances by this one's (default: the first)")
    add("--reference", metavar="NAME", help="test bias against this one, not the exact gradient")
    add("--x0", type=_numbers, metavar="A,B", help="start here; write --x0=-1,2 for a minus sign")
    add("--measure", type=_whole(2), metavar="N", help="take no steps: draw N samples at x0")


def _add_path_options(add: Callable[..., Any]) -> None:
    def option(name: str, purpose: str, **how: Any) -> None:
        default = _PATH_DEFAULTS[name.replace("-", "_")]
        add(f"--{name}", help=purpose + (f" (default: {default})" if default else ""), **how)

    option("steps", "steps on each path", type=_whole(1), metavar="N")
    option("lr", "the learning rate", type=_rate, metavar="RATE")
    option("samples", "samples averaged for a step", type=_whole(1), metavar="N")
    option(
        "variance-samples",
        f"samples measured at a step (default: at least {_BUILT_IN_VARIANCE_SAMPLES} for a "
        "built-in problem in batches; otherwise --samples, or 16 if that is 1)",
        type=_whole(2),
        metavar="N",
    )
    option("replicates", "independent runs, for the intervals", type=_whole(1), metavar="N")
    option("drive", "measure all on this one's path (default: each on its own)", metavar="NAME")


def _add_running_options(add: Callable[..., Any]) -> None:
    add("--seed", type=_whole(0), default=0, metavar="N", help="(default: %(default)s)")
    add("--workers", type=int, metavar="N", help="processes, or -1 for all cores (default: 1)")
    add("--scheduler", metavar="ADDRESS", help="use the workers of this Dask scheduler instead")
    add("--per-sample", action="store_true", help="use estimators, not batched_estimators")
    add("--checkpoint", metavar="FILE", help="save progress here, and go on from it if it exists")
    add("--out", type=Path, metavar="DIR", help="write the tables and the plot to this folder")
    add("--no-plot", action="store_true", help="leave the plot out of --out")
    add("--traceback", action="store_true", help="show where an error was raised")


def run(args: argparse.Namespace) -> int:
    _refuse_conflicts(args)
    problem = load_problem(args.problem, args.counts, args.column, args.stride, args.per_sample)
    if args.out is not None:
        _prepare_folder(args.out, plot=not args.no_plot)
    with _workers(args) as workers, warnings.catch_warnings():
        warnings.simplefilter("ignore", studies.ReliabilityWarning)  # The table ends with them.
        warnings.filterwarnings("ignore", "(overflow|invalid value|divide by zero) encountered")
        study = _study(problem, args, workers)
    try:
        print(study, flush=True)
    finally:
        if args.out is not None:
            written = _write(study, args.out, plot=not args.no_plot)
            print(f"\nWrote {', '.join(written)} in {args.out}")
    return 0


def _refuse_conflicts(args: argparse.Namespace) -> None:
    if args.scheduler is not None and args.workers is not None:
        raise ValueError("give either --workers or --scheduler, not both")
    for name in _PATH_DEFAULTS:
        if args.measure is not None and getattr(args, name) is not None:
            raise ValueError(
                f"--{name.replace('_', '-')} is for paths, but --measure takes no steps"
            )


def _study(problem: StudyProblem, args: argparse.Namespace, workers: Any) -> studies.Study:
    estimators = problem.estimators
    if args.estimators is not None:
        names = [name.strip() for name in args.estimators.split(",")]
        estimators = {
            name: estimators[_checks.choice("--estimators", name, estimators)] for name in names
        }
    x0 = problem.x0 if args.x0 is None else _shaped_like(args.x0, problem.x0)
    shared: dict[str, Any] = {
        "reference": problem.reference if args.reference is None else args.reference,
        "baseline": args.baseline,
        "seed": args.seed,
        "workers": workers,
        "batched": problem.batched,
        "checkpoint": args.checkpoint,
        "label": problem.label,
    }
    if args.measure is not None:
        return studies.measure(estimators, x0, n_samples=args.measure, **shared)
    given = {name: getattr(args, name) for name in _PATH_DEFAULTS}
    path = _PATH_DEFAULTS | {name: value for name, value in given.items() if value is not None}
    if args.variance_samples is None and args.problem in BUILT_IN and problem.batched:
        path["variance_samples"] = max(path["samples"], _BUILT_IN_VARIANCE_SAMPLES)
    return studies.compare(
        estimators,
        x0,
        n_samples=path.pop("samples"),
        n_variance_samples=path.pop("variance_samples"),
        objective=problem.objective,
        maximize=problem.maximize,
        **path,
        **shared,
    )


def _shaped_like(numbers: list[float], model: Any) -> Any:
    """The numbers in the shape, dtype and kind of array of the problem's own start."""
    layout, _ = Layout.of("x0", model)
    if len(numbers) != layout.size:
        raise ValueError(f"--x0 has {len(numbers)} numbers, but the problem needs {layout.size}")
    return layout.export(layout.xp.asarray(numbers, layout.dtype))


@contextlib.contextmanager
def _workers(args: argparse.Namespace) -> Iterator[Any]:
    if args.scheduler is None:
        yield 1 if args.workers is None else args.workers
        return
    if not args.scheduler.strip():
        raise ValueError("--scheduler is empty; it must be an address such as tcp://host:8786")
    distributed = import_extra("distributed", extra="dask", purpose="--scheduler")
    try:
        client = distributed.Client(args.scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise OSError(f"cannot reach a Dask scheduler at {args.scheduler}: {error}") from error
    with contextlib.closing(client):
        yield client


def _prepare_folder(folder: Path, *, plot: bool) -> None:
    """Fail now, and not after the study, if its results could not be written."""
    if plot:
        import_extra("matplotlib", extra="plot", purpose="--out, unless you add --no-plot,")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OSError(f"cannot make the folder {folder} for --out: {error.strerror}") from error
    if not os.access(folder, os.W_OK | os.X_OK):
        raise OSError(f"cannot write in the folder {folder} for --out")


def _write(study: studies.Study, folder: Path, *, plot: bool) -> list[str]:
    (folder / "summary.txt").write_text(f"{study}\n", encoding="utf-8")
    written = ["summary.txt"]
    for table in tables_of(study):
        study.to_csv(folder / f"{table}.csv", table=table)
        study.to_json(folder / f"{table}.json", table=table)
        written += [f"{table}.csv", f"{table}.json"]
    if plot:
        study.plot(folder / "study.png")
        written.append("study.png")
    return written


def _whole(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with contextlib.suppress(ValueError):
            if int(text) >= least:
                return int(text)
        raise argparse.ArgumentTypeError(f"must be a whole number, at least {least}; got {text!r}")

    return parse


def _numbers(text: str) -> list[float]:
    with contextlib.suppress(ValueError):
        numbers = [float(word) for word in text.split(",")]
        if all(map(math.isfinite, numbers)):
            return numbers
    raise argparse.ArgumentTypeError(f"must be finite numbers between commas; got {text!r}")


def _rate(text: str) -> float:
    with contextlib.suppress(ValueError):
        return _checks.number("lr", float(text), at_least=0)
    raise argparse.ArgumentTypeError(f"must be a number, at least 0; got {text!r}")
