"""The command line. It loads no numerical library until the thread count has been set."""

import argparse
import importlib.util
import math
import shlex
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fastopt_bench import machine, results, terminal, user_file
from fastopt_bench.growth import growth_runs
from fastopt_bench.overrides import Overrides
from fastopt_bench.registry import Operation, discover
from fastopt_bench.results import Results
from fastopt_bench.selection import Run, Selection
from fastopt_kernels.cores import usable_cores

FROM_A_CHECKOUT = "python -m bench"
_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg", ".eps")


def main(argv: Sequence[str] | None = None, prog: str = FROM_A_CHECKOUT) -> int:
    """Returns 1 if anything raised, and 2 for a request that cannot be met. A miss is no error."""
    argv = sys.argv[1:] if argv is None else argv
    options = make_parser(prog).parse_intermixed_args(argv)
    try:
        return _obey(options, f"{prog} {shlex.join(argv)}".rstrip())
    except BrokenPipeError:
        raise
    except (OSError, ValueError) as error:
        print(f"{prog}: error: {error}", file=sys.stderr)
        return 2


def _obey(options: argparse.Namespace, command: str) -> int:
    _check_outputs(options)
    files = [Path(name) for name in options.names if name.endswith(".py")]
    selection = _selection(options)
    if options.load:
        found = results.load(options.load)
        found.cases = selection.saved(found.cases)
        if not options.growth:
            print("\n".join(map(terminal.case_table, found.cases)))
    else:
        _get_ready(options, files)
        long = options.long or options.list or options.growth
        operations = _operations(files)
        runs = selection.cases(operations, device=options.device, long=long, scale=options.scale)
        runs = growth_runs(runs) if options.growth else runs
        if options.list:
            print("\n".join(map(_listed, runs)))
            return 0
        found = _run(runs, options, command, survey=selection.headline or options.growth)
        if all(case.subject in case.skipped for case in found.cases):
            first = found.cases[0]
            raise ValueError(f"nothing was timed, because {first.skipped[first.subject]}")
    if options.growth:
        print(terminal.growth_table(found.cases))
    elif summary := terminal.summary(found.cases, first_look=selection.headline):
        print(summary)
    _write_outputs(found, options)
    return int(any(case.failures for case in found.cases))


def make_parser(prog: str) -> argparse.ArgumentParser:
    everything = prog == FROM_A_CHECKOUT
    parser = argparse.ArgumentParser(
        prog=prog,
        description="Time fastopt's public calls, or your own kernel, beside their rivals and "
        "beside a loop that only moves the same bytes. With no arguments, it times "
        + ("every quick case." if everything else "the headline kernels, in about a minute."),
        epilog=f"example: {prog} adam_step --set n=1e4,1e5,1e6,1e7 --plot sweep.png",
    )
    add = parser.add_argument_group("what to run").add_argument
    add("names", nargs="*", metavar="NAME", help="operations, families, or your own FILE.py")
    add("-k", default="", metavar="TEXT", help="only cases with this in their title, as n=1e6")
    add(
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="change a parameter, as n=12345 or dtype=bfloat16; a list of sizes is a sweep",
    )
    add("--list", action="store_true", help="show the cases and their targets, and stop")
    add("--all", action="store_true", default=everything, help="every quick case")
    add("--long", action="store_true", help="include the cases that take minutes")
    add("--device", choices=["cpu", "cuda"], default="cpu", help="where to run (default: cpu)")
    add("--no-rivals", action="store_true", help="time only fastopt and the byte limit")
    add("--baseline", type=_checkout, metavar="DIR", help="also time the fastopt in this checkout")
    group = parser.add_argument_group("how to run it")
    add = group.add_mutually_exclusive_group().add_argument
    add("--scale", type=_positive, default=1, metavar="X", help="use X times as much data")
    add("--growth", action="store_true", help="time each operation at two sizes, ten times apart")
    add("--tiny", action="store_true", help="use tiny sizes, only to see that everything runs")
    add = group.add_argument
    add("--threads", type=int, metavar="N", help="threads for every contender (default: all cores)")
    add("--effort", type=int, default=1, metavar="N", help="take N times as many turns")
    add = parser.add_argument_group("results").add_argument
    add("--json", type=Path, metavar="FILE", help="save every figure, with hardware and versions")
    add("--markdown", type=Path, metavar="FILE", help="write the tables as Markdown")
    add("--plot", type=Path, metavar="FILE", help="draw a sweep, or else the speed-ups")
    add("--load", type=Path, nargs="+", metavar="FILE", help="show saved runs instead of running")
    return parser


def _positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def _checkout(text: str) -> Path:
    if not Path(text, "fastopt", "__init__.py").is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a checkout of fastopt")
    return Path(text).resolve()


def _selection(options: argparse.Namespace) -> Selection:
    if options.set and (options.load or options.tiny or options.growth or options.scale != 1):
        raise ValueError("--set cannot go with --load, --scale, --growth or --tiny")
    chooses = options.names or options.k or options.all or options.long or options.list
    return Selection(
        [name for name in options.names if not name.endswith(".py")],
        options.k,
        Overrides.parse(options.set),
        headline=not (chooses or options.load or options.growth or options.device == "cuda"),
    )


def _check_outputs(options: argparse.Namespace) -> None:
    """Find out now, not after minutes of timing, that the results cannot be written."""
    for path in filter(None, (options.json, options.markdown, options.plot)):
        if not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
        if path.is_dir():
            raise ValueError(f"cannot write {path}: it is a folder")
        if path.suffix == ".py":  # As in `--json mine.py`, with the file's own name forgotten.
            raise ValueError(f"will not write results to {path}, which is a program's name")
    if options.plot and importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")
    if options.plot and options.plot.suffix.lower() not in _PICTURES:
        raise ValueError(f"cannot draw {options.plot}: it must end in {', '.join(_PICTURES)}")


def _get_ready(options: argparse.Namespace, files: Sequence[Path]) -> None:
    cores = usable_cores()
    options.threads = cores if options.threads is None else options.threads
    if not 1 <= options.threads <= cores:
        raise ValueError(f"--threads must be from 1 to {cores}, the cores available")
    if options.effort < 1:
        raise ValueError("--effort must be at least 1")
    if files and options.baseline:
        raise ValueError("--baseline times fastopt's own operations, not those of a file")
    machine.level_the_field(options.threads)
    if options.device == "cuda" and not options.list and (reason := machine.why_no_card()):
        raise ValueError(f"cannot time on a card, because {reason}")


def _operations(files: Sequence[Path]) -> dict[str, Operation]:
    found: dict[str, Operation] = {}
    for path in files:
        for name, operation in user_file.operations_in(path).items():
            if found.setdefault(name, operation) is not operation:
                raise ValueError(f"two operations are named {name!r}")
    return found or discover()


def _listed(run: Run) -> str:
    operation, case, scale = run
    title = f"{operation.family}: {operation.name} {case.name(scale)}"
    title += " (--long)" if case.long else ""
    return "\n    ".join([title, *(target.describe() for target in case.targets)])


def _run(runs: Sequence[Run], options: argparse.Namespace, command: str, survey: bool) -> Results:
    """A survey is brief, and shows a progress bar in place of each case's table."""
    from fastopt._progress import progress_bar
    from fastopt_bench.runner import Plan, run_case
    from fastopt_bench.timing import BRIEF, Effort

    plan = Plan(
        tiny=options.tiny,
        rivals=not (options.no_rivals or options.growth),
        always_generic=not survey,
        effort=(BRIEF if survey else Effort()).times(options.effort),
        baseline=options.baseline,
    )
    found = Results([], [])
    bar = progress_bar(None if survey else False, total=len(runs), label="timing", unit="case")
    with bar as advance:
        for operation, case, scale in runs:
            found.cases.append(result := run_case(operation, case, replace(plan, scale=scale)))
            advance(1)
            if result.failures or not survey:
                print(terminal.case_table(result), flush=True)
            found.conditions = [machine.describe(command, options.device, options.threads)]
            if options.json:  # After every case, so that an interrupted run keeps what it measured.
                results.save(found, options.json)
    return found


def _write_outputs(found: Results, options: argparse.Namespace) -> None:
    if options.json:
        results.save(found, options.json)
    if options.markdown:
        from fastopt_bench import markdown

        markdown.write(found, options.markdown)
    if options.plot:
        from fastopt_bench import plot

        plot.draw(found, options.plot)
    elif any(case.swept for case in found.cases):
        print("To draw this sweep, add --plot FILE.png.")
