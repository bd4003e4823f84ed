"""The third check: no kernel reads or writes out of bounds."""

import pytest

from fastopt_kernels import selfcheck
from fastopt_kernels.selfcheck.comparison import disagreement
from tests.support.optional import need

simulator = need("tests.support.simulator")
faulty = need("tests.cuda.faulty")


@pytest.fixture(autouse=True)
def simulated():
    with simulator.simulated():
        yield


@pytest.mark.parametrize("case", selfcheck.all_cases(), ids=lambda case: case.name)
def test_kernels_stay_in_bounds_and_agree_with_generic(case):
    assert disagreement(case, "cuda", "float32") is None


def test_a_sound_kernel_passes():
    assert disagreement(faulty.BY_NAME["sound"], "cuda", "float32") is None


@pytest.mark.parametrize(
    ("name", "index"),
    [("read_past_the_end", 200), ("address_past_the_end", 200), ("read_before_the_start", -1)],
)
def test_planted_faults_are_caught(name, index):
    with pytest.raises(IndexError, match=f"index {index} is out of bounds"):
        faulty.BY_NAME[name].run("cuda", "float32")


def test_a_misaligned_wide_load_is_caught():
    with pytest.raises(AssertionError, match="misaligned"):
        faulty.BY_NAME["address_misaligned"].run("cuda", "float32")
