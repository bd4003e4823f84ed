import numba
import numpy as np
import pytest

from fastopt_kernels.interface.line import LINE
from tests.support.backends import only

DTYPES = pytest.mark.parametrize("dtype", ["float32", "float64"])


def vectors(count, n, dtype):
    return np.random.default_rng(n).standard_normal((count, n)).astype(dtype)


@DTYPES
@pytest.mark.parametrize("n", [1, 2500])
def test_one_search_step(backend, dtype, n):
    kernels, (x, direction, g, new_g) = backend.kernels(LINE), vectors(4, n, dtype)
    s, d, y, returned, kept_x, lent, kept_g = map(backend.array, (x, direction, g, new_g, x, x, x))
    with backend.expect(launches=5, waits=0):
        overflows = kernels.trial_point(s, d, 0.25, kept_x, lent)
        summary = kernels.measure_gradient(returned, d, kept_g)
        kernels.curvature_pair(kept_x, kept_g, s, y)

    new_x = x - direction / 4
    for found, expected in [(kept_x, new_x), (lent, new_x), (s, new_x - x), (y, new_g - g)]:
        np.testing.assert_array_equal(backend.host(found), expected, strict=True)
    assert backend.host(overflows) == [0]
    exact = [new_g.astype("float64") @ direction, abs(new_g).max()]
    np.testing.assert_allclose(backend.host(summary), exact, rtol=1e-12)
    uncopied = kernels.measure_gradient(returned, d, None)
    np.testing.assert_array_equal(backend.host(uncopied), backend.host(summary))


@DTYPES
@pytest.mark.parametrize("bad", [np.nan, -np.nan, -np.inf])
@pytest.mark.parametrize("place", [0, 1500, -1])
def test_non_finite_entries_are_seen(backend, dtype, bad, place):
    kernels, (good, spoilt) = backend.kernels(LINE), vectors(2, 2500, dtype)
    spoilt[place] = bad
    good, spoilt, kept, lent = map(backend.array, (good, spoilt, good, good))
    assert backend.host(kernels.trial_point(good, spoilt, 1.0, kept, lent)) == [1]
    dot, largest = backend.host(kernels.measure_gradient(spoilt, good, None))
    assert not np.isfinite(dot)
    np.testing.assert_equal(largest, abs(bad))


def test_float32_is_widened_for_steps_and_sums(backend):
    kernels = backend.kernels(LINE)
    x, kept, lent = (backend.array([1e30, 0], "float32") for _ in range(3))
    direction = backend.array([0, 1e-30], "float32")
    assert backend.host(kernels.trial_point(x, direction, 1e50, kept, lent)) == [0]
    np.testing.assert_allclose(backend.host(kept), [1e30, -1e20], rtol=1e-6)
    assert backend.host(kernels.trial_point(x, direction, 1e70, kept, lent)) == [1]
    assert backend.host(kernels.measure_gradient(x, x, None)) == pytest.approx([1e60, 1e30])


@only("cpu")
def test_any_thread_count_gives_the_same_bits(backend):
    kernels, usual = backend.kernels(LINE), numba.get_num_threads()

    def run(threads):
        x, direction, g, new_g, kept_x, lent, kept_g = vectors(7, 100_003, "float64")
        x[[5, -5]] = np.inf
        numba.set_num_threads(threads)
        try:
            overflows = kernels.trial_point(x, direction, 0.3, kept_x, lent)
            summary = kernels.measure_gradient(new_g, direction, kept_g)
            kernels.curvature_pair(kept_x, kept_g, x, g)
        finally:
            numba.set_num_threads(usual)
        return np.concatenate([overflows, summary, lent, x, g])

    np.testing.assert_array_equal(run(usual), run(1))
