"""The second check, and with a card the fourth: every kernel gives what `generic` gives.

The public functions run on the same fixture, in the tests of their own modules.
"""

import numpy as np
import pytest

from fastopt_kernels import selfcheck
from fastopt_kernels.selfcheck.comparison import disagreement
from tests.support.backends import EMULATED, only
from tests.support.emulator import DivergentBarrier
from tests.support.optional import need

runtime = need("fastopt_kernels.cuda.runtime")
faulty = need("tests.cuda.faulty")


@pytest.mark.parametrize("dtype", selfcheck.DTYPES)
@pytest.mark.parametrize("case", selfcheck.all_cases(), ids=lambda case: case.name)
def test_kernels_agree_with_generic(cuda_backend, case, dtype):
    assert disagreement(case, "cuda", dtype) is None


def test_a_sound_kernel_passes(cuda_backend):
    assert disagreement(faulty.BY_NAME["sound"], "cuda", "float32") is None


@runtime.kernel
def square_less_one(values):
    if runtime.thread_index() == 0:
        values[0] = values[0] * values[0] - 1


def test_a_product_is_fused_with_its_sum(cuda_backend):
    values = cuda_backend.array([1 + 2.0**-30])
    runtime.launch(square_less_one, 1, values)
    assert cuda_backend.host(values) == [2.0**-29 + 2.0**-60]


@only(*EMULATED)
def test_a_missing_barrier_shows_in_one_order_alone(backend):
    fault = disagreement(faulty.BY_NAME["missing_barrier"], "cuda", "float32")
    if backend.variant == "cuda-forwards":
        assert fault is None
    else:
        assert "holds nan at [1]" in fault


@only(*EMULATED)
@pytest.mark.parametrize("name", ["divergent_barrier", "mismatched_barriers"])
def test_a_barrier_that_some_threads_miss_is_caught_and_leaves_no_trace(backend, name):
    with pytest.raises(DivergentBarrier):
        faulty.BY_NAME[name].run("cuda", "float32")
    assert disagreement(faulty.BY_NAME["sound"], "cuda", "float32") is None


@only(*EMULATED)
@pytest.mark.parametrize("name", ["unwritten_shared_memory", "unwritten_result"])
def test_unwritten_memory_is_caught(backend, name):
    assert "holds nan" in disagreement(faulty.BY_NAME[name], "cuda", "float32")


@only("cuda-forwards")
def test_a_float_atomic_is_refused_by_the_emulator(backend):
    with pytest.raises(NotImplementedError, match="atomic"):
        faulty.BY_NAME["float_atomic"].run("cuda", "float32")


@only("cuda-forwards")
def test_a_host_array_is_refused(backend):
    values = np.zeros(faulty.SIZE, "float32")
    with pytest.raises(TypeError, match=r"takes device arrays.*numpy\.ndarray"):
        runtime.launch(faulty.sound, 1, values, backend.array(values))
