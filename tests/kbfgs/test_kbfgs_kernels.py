"""What the K-BFGS kernels promise beyond the small layers of the other tests."""

import numpy as np
import pytest

import fastopt
from fastopt_kernels.interface.kbfgs import KBFGS_KERNELS, blend
from tests.kbfgs.kbfgs_support import frozen
from tests.support.backends import only
from tests.support.optional import need
from tests.support.threads import numba_threads


@pytest.mark.parametrize("shape", [(1, 1), (5000, 3), (3, 700), (4, 0)])
def test_means_of_float32_are_summed_in_float64(backend, shape):
    rows = (3e38 * np.random.default_rng(0).uniform(0.9, 1, shape)).astype("float32")
    means, fault = backend.xp.empty(shape[1], "float64"), backend.array([0], "int32")
    backend.kernels(KBFGS_KERNELS).column_means(backend.array(rows), means, fault)
    np.testing.assert_allclose(backend.host(means), rows.mean(axis=0, dtype="float64"), rtol=1e-13)
    assert backend.host(fault) == 0


def test_averages_that_fade_below_the_normal_range_become_zero(backend):
    tiny = np.finfo("float64").tiny
    old = backend.array([[tiny, -tiny], [2 * tiny, 1.0]])
    new, zeros = backend.xp.empty((2, 2)), backend.xp.zeros((2, 2))
    c, fault = blend("float64", keep=0.5, gain=1, extra_gain=1), backend.array([0], "int32")
    kernels = backend.kernels(KBFGS_KERNELS)
    kernels.average_gradient(new, old, 0, zeros, zeros, c, fault)
    assert backend.host(new).tolist() == [[0, 0], [tiny, 0.5]]
    kernels.average_inputs(old, old, zeros, backend.xp.zeros(2), c, fault)
    assert backend.host(old).tolist() == [[0, 0], [tiny, 0.5]]


@only("cpu")
def test_threads_change_no_bit_and_miss_no_fault(backend):
    torch = need("torch")

    def two_steps(poison=0.0):
        rng = np.random.default_rng(0)
        W, b = rng.normal(size=(513, 514)), rng.normal(size=513)  # Enough for two threads.
        passes = [[rng.normal(size=(515, n)) for n in (514, 513, 513)] for _ in range(4)]
        passes[-1][-1][-1, -1] += poison
        optimizer = fastopt.KBFGS([(torch.from_numpy(W), torch.from_numpy(b))], lr=0.1)
        results = iter([(0, [layer]) for layer in passes])
        for _ in range(2):
            optimizer.step(results.__next__)
        return np.column_stack([W, b])

    threaded = two_steps()
    with pytest.raises(FloatingPointError, match="delta"):
        two_steps(poison=np.inf)
    with numba_threads(1):
        assert frozen(two_steps()) == frozen(threaded)
    with fastopt.use_backend("generic"):
        np.testing.assert_allclose(threaded, two_steps(), rtol=0, atol=1e-12)
