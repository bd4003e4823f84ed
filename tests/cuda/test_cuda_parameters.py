"""Arguments reach a kernel as they were given, although Numba's dispatcher does not pack them."""

from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.backends import only
from tests.support.optional import need

runtime = need("fastopt_kernels.cuda.runtime")
pytestmark = only("cuda-forwards", "cuda-card")


class Pair(NamedTuple):
    first: float
    second: float


@runtime.float64_kernel
def echo(flag, small, nested, pair, last, out):
    if runtime.thread_index() == 0:
        (single, count), unsigned, double = nested
        out[0], out[1], out[2], out[3], out[4] = flag, small, single, count, unsigned >> 60
        out[5], out[6], out[7], out[8] = double, pair.first, pair.second, last


@runtime.kernel
def gather(matrix, out):
    if runtime.thread_index() == 0:
        for i in range(matrix.shape[0]):
            for j in range(matrix.shape[1]):
                out[i, j] = matrix[i][j]


def test_numbers_of_every_width_arrive_in_order(backend):
    out = backend.xp.empty(9)
    nested = (np.float32(0.1), -(2**40)), np.uint64(2**64 - 1), 0.1
    pair = runtime.narrowed(Pair(0.1, -1e39), np.dtype("float32"))
    runtime.launch(echo, 1, True, np.int16(-3), nested, pair, np.int32(7), out)
    single = float(np.float32(0.1))
    assert backend.host(out).tolist() == [1, -3, single, -(2**40), 15, 0.1, single, -np.inf, 7]


def test_one_kernel_takes_each_layout_and_dtype_in_turn(backend):
    views = [lambda a: a, lambda a: a.T, lambda a: a[::-1, ::2], lambda a: a[1:2][::-1]]
    for dtype, view in [*(("float32", view) for view in views), ("float64", views[0])]:
        values = np.arange(12, dtype=dtype).reshape(3, 4)
        out = backend.xp.empty(view(values).shape, dtype)
        runtime.launch(gather, 1, view(backend.array(values)), out)
        np.testing.assert_array_equal(backend.host(out), view(values))


def test_threads_do_not_share_their_parameters(backend):
    def copied(value):
        out = backend.xp.empty((1, 1), "float32")
        runtime.launch(gather, 1, backend.array([[value]], "float32"), out)
        return backend.host(out).item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(copied, range(200))) == list(range(200))


def test_a_launch_that_the_driver_refuses_names_the_kernel_and_the_cause(backend, monkeypatch):
    refusal = runtime.driver.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    monkeypatch.setattr(runtime.driver, "cuLaunchKernel", lambda *_: (refusal,))
    matrix = backend.array([[1.0]], "float32")
    with pytest.raises(RuntimeError, match=r"\.gather could not be launched: .*OUT_OF_RESOURCES"):
        runtime.launch(gather, 1, matrix, matrix)
