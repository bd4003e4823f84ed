import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastopt
from tests.support.backends import only
from tests.support.layouts import dtypes, laid_out, layouts, seeds
from tests.support.memory import peak_bytes
from tests.support.optional import need


def assert_matches_numpy(backend, stats, samples):
    wide = samples.astype(float)
    variance = wide.var(axis=0, ddof=1)
    tolerance = max(np.finfo(samples.dtype).eps, 1e-13)
    for found, expected in [(stats.mean, wide.mean(axis=0)), (stats.variance, variance)]:
        assert (found.shape, found.dtype) == (samples.shape[1:], samples.dtype)
        np.testing.assert_allclose(backend.host(found), expected, rtol=tolerance, atol=1e-14)
    norms = np.linalg.norm(wide.reshape(len(wide), -1), axis=1)
    assert stats.mean_variance == pytest.approx(variance.mean(), rel=1e-12)
    assert stats.norm_variance == pytest.approx(norms.var(ddof=1), rel=1e-10)


@only("generic", "cpu", "cuda-forwards", "cuda-card")
@given(st.integers(2, 9), st.lists(st.integers(1, 6), max_size=2), dtypes, layouts, seeds)
def test_any_shape_and_layout(backend, k, shape, dtype, layout, seed):
    samples = np.random.default_rng(seed).standard_normal((k, *shape)).astype(dtype)
    view, _ = laid_out(backend, samples, layout)
    assert_matches_numpy(backend, fastopt.gradient_stats(view), samples)


@pytest.mark.parametrize("shape", [(5, 9001), (6000, 3), (37, 1025)])
def test_wide_and_tall_batches(backend, shape):
    samples = np.random.default_rng(0).standard_normal(shape)
    array = backend.array(samples)
    with backend.expect(waits=1):
        stats = fastopt.gradient_stats(array)
    assert_matches_numpy(backend, stats, samples)


def test_a_large_mean_does_not_cancel_the_variance(backend):
    stats = fastopt.gradient_stats(backend.array(1e15 + np.array([[0.0], [1], [1], [2], [6]])))
    assert stats.mean_variance == pytest.approx(5.5, rel=1e-14)
    assert stats.norm_variance == pytest.approx(5.5, rel=1e-14)


@pytest.mark.parametrize(
    ("dtype", "mean", "spread"), [("float32", 0, 1e30), ("float64", 1e160, 1e153)]
)
def test_nothing_overflows_while_the_result_fits(backend, dtype, mean, spread):
    stats = fastopt.gradient_stats(backend.array(mean + spread * np.array([[1], [2], [3]]), dtype))
    assert (stats.mean_variance, stats.norm_variance) == pytest.approx([spread**2] * 2, rel=1e-6)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_one_sample_has_an_unknown_variance(backend):
    stats = fastopt.gradient_stats(backend.array([[1.0, 2.0]]))
    assert backend.host(stats.mean).tolist() == [1, 2]
    assert np.isnan([*backend.host(stats.variance), stats.mean_variance, stats.norm_variance]).all()


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_nan_stays_in_its_component(backend):
    stats = fastopt.gradient_stats(backend.array([[1.0, 2.0], [np.nan, 4.0]]))
    np.testing.assert_array_equal(backend.host(stats.variance), [np.nan, 2])
    assert np.isnan([stats.mean_variance, stats.norm_variance]).all()


def test_samples_may_be_empty_but_there_must_be_one(backend):
    stats = fastopt.gradient_stats(backend.array(np.ones((3, 0))))
    np.testing.assert_equal((stats.mean.shape, *stats[2:]), ((0,), np.nan, 0))
    for samples in (np.ones((0, 3)), 1.0):
        with pytest.raises(ValueError, match="at least one row"):
            fastopt.gradient_stats(backend.array(samples))


def test_results_are_of_the_kind_that_went_in():
    torch = need("torch")
    stats = fastopt.gradient_stats(torch.tensor([1.0, 3.0], requires_grad=True))
    torch.testing.assert_close(stats.mean, torch.tensor(2.0))
    assert fastopt.gradient_stats([[1], [2]]).mean.dtype == np.float64


def test_no_temporary_has_the_size_of_the_input():
    samples = np.random.default_rng(0).standard_normal((32, 20_000))
    fastopt.gradient_stats(samples)
    peak = peak_bytes(lambda: fastopt.gradient_stats(samples))
    assert peak < 3 * samples[0].nbytes
