"""The `fastopt` command. But for `bench`, a subcommand is a module with an `add_parser`."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from fastopt import __version__
from fastopt._workers.errors import SamplingError, describe
from fastopt.cli import info, study

# These are how the package reports a mistake, so their messages stand alone.
_EXPLAINED = (SamplingError, ValueError, TypeError, ImportError, OSError)
_INTERRUPTED, _BROKEN_PIPE = 130, 141  # As a shell reports those signals.


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status. A failure is reported in one line."""
    parser = _Parser(prog="fastopt", description="Fused optimizer kernels, and variance studies.")
    parser.add_argument("--version", action="version", version=f"fastopt {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for command in (study, info):
        command.add_parser(subparsers)
    subparsers.add_parser("bench", help="time the kernels, or your own, on this machine")
    argv = sys.argv[1:] if argv is None else argv
    if argv and argv[0] == "bench":  # It has a parser of its own, for a checkout's sake.
        args = argparse.Namespace(command="bench", run=_bench, arguments=argv[1:])
    else:
        args = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the terminal cannot show must not cost a finished study its table.
        sys.stdout.reconfigure(errors="backslashreplace")

    prefix = f"fastopt {args.command}"
    try:
        status: int = args.run(args)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(f"{prefix}: interrupted", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:
        # Python flushes once more as it exits, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except Exception as error:
        if getattr(args, "traceback", False):
            raise
        message = str(error) if isinstance(error, _EXPLAINED) else describe(error)
        print(f"{prefix}: error: {' '.join(message.split())}", file=sys.stderr)
        return 1
    return status


def _bench(args: argparse.Namespace) -> int:
    from fastopt_bench.cli import main

    return main(args.arguments, prog="fastopt bench")
