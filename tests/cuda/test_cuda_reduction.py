import math

import numpy as np
import pytest

from tests.support.optional import need

runtime = need("fastopt_kernels.cuda.runtime")
reduction = need("fastopt_kernels.cuda.reduction")
cuda = runtime.cuda
group_max, group_norm, group_sum = reduction.group_max, reduction.group_norm, reduction.group_sum


@runtime.float64_kernel
def _reduce_groups(values, width, results):
    i = cuda.threadIdx.x
    results[0, i] = group_sum(values[i], width)
    results[1, i] = group_sum(-values[i], width)
    results[2, i] = group_max(values[i], width)
    results[3, i] = group_norm(values[i], width)


@pytest.mark.parametrize("width", [1, 2, 32, 256])
def test_every_thread_gets_the_results_of_its_group(cuda_backend, width):
    values = np.random.default_rng(0).standard_normal(runtime.BLOCK)
    values[200] = np.nan
    results = cuda_backend.xp.empty((4, runtime.BLOCK))
    runtime.launch(_reduce_groups, 1, cuda_backend.array(values), width, results)
    groups = values.reshape(-1, width)
    expected = [groups.sum(1), -groups.sum(1), groups.max(1), np.linalg.norm(groups, axis=1)]
    np.testing.assert_allclose(
        cuda_backend.host(results), np.repeat(expected, width, axis=1), rtol=1e-12
    )


@pytest.mark.parametrize("shape", [(1, 0), (1, 1), (1, 1056), (6, 257), (300, 3)])
def test_norms_are_finished_in_one_launch_without_a_wait(cuda_backend, shape):
    partials = np.arange(math.prod(shape), dtype=float).reshape(shape)
    on_device = cuda_backend.array(partials)
    with cuda_backend.expect(launches=1, waits=0, operations=0):
        norms = reduction.finish_norms(on_device)
    np.testing.assert_allclose(cuda_backend.host(norms), np.linalg.norm(partials, axis=1), 1e-14)


def test_the_host_finishes_partials_quietly_and_keeps_nan(cuda_backend):
    partials = cuda_backend.array([[1, 2], [1e308, 1e308], [np.inf, -np.inf], [np.nan, 1]])
    with np.errstate(all="raise"):
        results = reduction.fetch_sums_and_max(partials)
    np.testing.assert_array_equal(results, [3, np.inf, np.nan, np.nan])


@pytest.mark.parametrize(
    "values",
    [
        [0.0],
        [3.0, -4.0],
        [1e300, -1e300, 1.0],
        [1e-300, 3e-300],
        [5e-324],
        [2.0**-450, 2.0**-451],
        [2.0**450, 2.0**451],
        [math.inf, 1.0],
        [1e300, math.nan],
        [1e-300, math.nan],
    ],
)
@pytest.mark.parametrize("stride", [1, 256], ids=["across threads", "in one thread"])
def test_norms_neither_overflow_nor_vanish(cuda_backend, values, stride):
    partials = np.zeros(len(values) * stride)
    partials[::stride] = values
    norm = cuda_backend.host(reduction.finish_norms(cuda_backend.array([partials])))
    np.testing.assert_allclose(norm, math.hypot(*values), rtol=1e-15)
