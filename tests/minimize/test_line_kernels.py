import numba
import numpy as np
import pytest

from fastopt_kernels.interface.line import LINE
from tests.support.backends import only
from tests.support.threads import numba_threads

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


def vectors(count, n, dtype):
    return np.random.default_rng(n).standard_normal((count, n)).astype(dtype)


@DTYPES
@pytest.mark.parametrize("n", [1, 2500])
def test_one_search_step(backend, dtype, n):
    kernels, (x0, d0, g0, g1) = backend.kernels(LINE), vectors(4, n, dtype)
    x, direction, g, new, point, y = map(backend.array, (x0, d0, g0, g1, x0, x0))
    with backend.expect(launches=3, waits=2):
        placed = kernels.trial_point(x, direction, 0.3, g, point)
        measured = kernels.measure_gradient(new, direction)
        kernels.take_step(x, direction, 0.3, g, new, y)

    x1, wide = backend.host(point), d0.astype("float64")
    np.testing.assert_allclose(x1, x0 - 0.3 * wide, rtol=np.finfo(dtype).eps, atol=1e-15)
    for found, expected in [(x, x1), (direction, x1 - x0), (g, g1), (y, g1 - g0), (new, g1)]:
        np.testing.assert_array_equal(backend.host(found), expected, strict=True)
    np.testing.assert_allclose(placed, [g0 @ wide, 0], rtol=1e-12)
    np.testing.assert_allclose(measured, [g1 @ wide, abs(g1).max()], rtol=1e-12)


@DTYPES
@pytest.mark.parametrize("bad", [np.nan, -np.nan, -np.inf])
@pytest.mark.parametrize("place", [0, 1500, -1])
def test_non_finite_entries_are_seen(backend, dtype, bad, place):
    kernels, (good, spoilt) = backend.kernels(LINE), vectors(2, 2500, dtype)
    spoilt[place] = bad
    good, spoilt, out = map(backend.array, (good, spoilt, good))
    assert kernels.trial_point(good, spoilt, 1.0, good, out)[1]
    dot, largest = kernels.measure_gradient(spoilt, good)
    assert not np.isfinite(dot)
    np.testing.assert_equal(largest, abs(bad))


def test_float32_is_widened_for_steps_and_sums(backend):
    kernels = backend.kernels(LINE)
    x, out = (backend.array([1e30, 0], "float32") for _ in range(2))
    direction = backend.array([0, 1e-30], "float32")
    assert not kernels.trial_point(x, direction, 1e50, x, out)[1]
    np.testing.assert_allclose(backend.host(out), [1e30, -1e20], rtol=1e-6)
    assert kernels.trial_point(x, direction, 1e70, x, out)[1]
    assert kernels.measure_gradient(x, x) == pytest.approx([1e60, 1e30])


@only("cpu")
def test_any_thread_count_gives_the_same_bits(backend):
    kernels, usual = backend.kernels(LINE), numba.get_num_threads()

    def run(threads):
        x, direction, g, new, point, y = vectors(6, 100_003, "float64")
        x[[5, -5]] = np.inf
        with numba_threads(threads):
            placed = kernels.trial_point(x, direction, 0.3, g, point)
            measured = kernels.measure_gradient(new, direction)
            kernels.take_step(x, direction, 0.3, g, new, y)
        return np.concatenate([placed, measured, point, x, direction, g, y])

    np.testing.assert_array_equal(run(usual), run(1))
