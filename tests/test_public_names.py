"""Every public name, signature and flag is pinned in data/public_names.txt.

Released lines may gain optional keywords, and new lines may be added; nothing else may change.
`python -m tests.test_public_names` rewrites the file, so that the difference can be reviewed.
"""

import argparse
import ast
import dataclasses
import enum
import inspect
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fastopt
import fastopt.bench
from fastopt._minimize.driver import MinimizeResult, MinimizeState
from fastopt.cli import info, study
from fastopt.primal_dual.results import Result, State
from fastopt.stochastic.run import SamplingState
from fastopt.studies.path_job import StudyState
from fastopt_bench.cli import make_parser
from tests.support.optional import need

ROOT = Path(__file__).parents[1]
PINNED = ROOT / "tests/data/public_names.txt"
# Users never name these classes, but they read their attributes.
RETURNED = {
    "result of minimize": MinimizeResult,
    "callback state of minimize": MinimizeState,
    "callback state of stochastic_adam": SamplingState,
    "callback state of studies.compare": StudyState,
    "result of primal_dual.solve": Result,
    "callback state of primal_dual.solve": State,
}
OPERATORS = ("__matmul__", "__rmatmul__", "__getitem__", "__iter__", "__len__")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def is_method(value):
    return inspect.isroutine(value) and callable(value)  # A cached property is only the first.


def members(name, cls):
    ours = [base for base in cls.__mro__ if base.__module__.startswith("fastopt")]
    names = {member for base in ours for member in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    for member in sorted(names):
        if not member.startswith("_") or member in OPERATORS:
            value = getattr(cls, member, None)
            yield f"{name}.{member}{signature(value) if is_method(value) else ''}"


def describe(name, value):
    if inspect.ismodule(value):
        for member in value.__all__:
            yield from describe(f"{name}.{member}", getattr(value, member))
    elif not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value!r}" for member in value)
    else:
        is_made_by_us = issubclass(value, BaseException) or value.__name__ in (
            "Run",
            "Study",
            "Estimate",
        )
        yield name if is_made_by_us else name + signature(value)
        yield from members(name, value)


def flags():
    commands = argparse.ArgumentParser().add_subparsers()
    study.add_parser(commands)
    info.add_parser(commands)
    for command, parser in (commands.choices | {"bench": make_parser("fastopt bench")}).items():
        for action in parser._actions:
            yield f"$ fastopt {command} {' '.join(action.option_strings) or action.dest}"


def public_names():
    yield from describe("fastopt", fastopt)
    for name, cls in RETURNED.items():
        yield from members(f"({name})", cls)
    yield from describe("fastopt.bench", fastopt.bench)
    yield from flags()


def test_names_signatures_and_flags_are_as_pinned():
    need("torch")
    assert list(public_names()) == PINNED.read_text().splitlines()


def test_importing_loads_no_dependency_but_numpy():
    script = (
        "import sys, numpy.random; before = set(sys.modules); import fastopt; "
        "print(*sorted({name.partition('.')[0] for name in set(sys.modules) - before}))"
    )
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert loaded - sys.stdlib_module_names - {"numpy"} == {"fastopt", "fastopt_kernels"}


def test_objects_say_what_they_are():
    assert repr(fastopt.KBFGS([np.ones((2, 3))], lr=0.1)) == "<KBFGS layers=1, steps=0, lr=0.1>"
    assert repr(fastopt.studies.ObliqueJump()) == "<ObliqueJump problem of size 4>"


def test_another_librarys_spelling_of_maxiter_is_pointed_out():
    with pytest.raises(TypeError, match="did you mean 'maxiter'"):
        fastopt.primal_dual.solve([[1.0]], [1.0], fastopt.primal_dual.L1(1.0), max_iter=3)


def imported_packages(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.partition(".")[0]


def test_only_the_kernels_know_numba_and_they_do_not_know_fastopt():
    assert "numba" not in set(imported_packages("fastopt"))
    assert "fastopt" not in set(imported_packages("kernels"))


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in public_names()))
