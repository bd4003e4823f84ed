"""The one command for a machine with a card."""

import pytest

from tests.cuda import card
from tests.support.backends import why_no_card

_WITHOUT_EXTRAS = """
from importlib.machinery import PathFinder
from importlib.util import find_spec

hidden = (
    "pathos multiprocess dill dask distributed optax jax hypothesis sklearn mlxtend pandas copt "
    "pyproximal matplotlib torch tqdm cloudpickle psutil dateutil filelock greenlet"
).split()
find = PathFinder.find_spec
PathFinder.find_spec = classmethod(lambda _, name, *a: None if name in hidden else find(name, *a))
from tests.cuda.card import run_tests
status = run_tests("--collect-only", "--assert=plain", "-m", "gpu")
find_spec("hypothesis")  # As PyTorch does.
raise SystemExit(status)
"""


def test_without_a_card_it_fails_instead_of_skipping_everything(capfd):
    if not why_no_card():
        pytest.skip("there is a card")
    assert card.main([]) == 1
    assert "there is no CUDA card" in capfd.readouterr().err


def test_every_stage_runs_and_one_failure_fails_the_command(monkeypatch, capsys):
    commands = []

    def run_python(*arguments):
        commands.append(arguments)
        return int("info" in arguments)

    monkeypatch.setattr(card, "run_python", run_python)
    assert card.main(["--tiny"]) == 1
    assert commands[-1] == ("-m", "bench", "--device", "cuda", "--tiny")
    assert capsys.readouterr().out == "self-check: FAILED\ntests: passed\nbenchmark: passed\n"


def test_the_card_tests_are_found_without_any_optional_package(capfd):
    status = card.run_python("-c", _WITHOUT_EXTRAS)
    output = "".join(capfd.readouterr())
    assert status == 0, output[-3000:]
    assert "test_steps.py" in output  # It holds property tests too.
