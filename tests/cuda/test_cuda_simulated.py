"""The third check: no kernel reads or writes out of bounds."""

import functools

import pytest

from fastopt_kernels import selfcheck
from tests.support.optional import need
from tests.support.simulator import run_simulated

need("fastopt_kernels.cuda.runtime")


@functools.cache
def verdicts():
    """One process serves every test, since starting it costs more than most cases do."""
    families = [f"{selfcheck.__name__}.{family}" for family in selfcheck.families()]
    return run_simulated(*families, "tests.cuda.faulty")


@pytest.mark.parametrize("case", selfcheck.all_cases(), ids=lambda case: case.name)
def test_kernels_stay_in_bounds_and_agree_with_generic(case):
    assert verdicts()[case.name] is None


def test_a_sound_kernel_passes():
    assert verdicts()["norms.sound"] is None


@pytest.mark.parametrize(
    ("name", "index"),
    [("read_past_the_end", 200), ("address_past_the_end", 200), ("read_before_the_start", -1)],
)
def test_planted_faults_are_caught(name, index):
    assert verdicts()[f"norms.{name}"].startswith(f"IndexError: index {index} is out of bounds")
