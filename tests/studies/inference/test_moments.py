import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from fastopt.studies.inference.moments import Moments


def test_merged_moments_match_scipy_beside_a_large_mean():
    rows = np.random.default_rng(0).gamma(2, size=(500, 3)) + 1e9
    merged = Moments.empty(3)
    for block in np.split(rows, [1, 40, 300]):
        moments = Moments.empty(3)
        for chunk in np.array_split(block, min(len(block), 3)):
            moments.add(chunk)
        merged.merge(moments)
    centred = rows - 1e9
    assert merged.count == 500
    assert_allclose(merged.mean - 1e9, centred.mean(0), rtol=1e-6)
    assert_allclose(merged.variance, centred.var(0, ddof=1), rtol=1e-12)
    assert_allclose(merged.kurtosis, stats.kurtosis(centred, fisher=False), rtol=1e-11)
    assert_allclose(merged.skewness, stats.skew(centred), rtol=1e-11)


@pytest.mark.parametrize(("first", "k"), [(0, 1), (0, 6), (1, 2), (1, 5)])
def test_rows_are_measured_across_tiles_and_leaves(backend, first, k):
    rng, edges = np.random.default_rng(k), (0, 3, 3, 4200, 4300)
    earlier, rows = (rng.integers(0, 3, (count, 4300)).astype("float32") for count in (3, k))
    target, moments = rng.standard_normal(4300), Moments.empty(4300, backend.xp)
    moments.add(backend.array(earlier))
    changes = backend.array(np.ones(4300, "float32"))
    found = moments.add(backend.array(rows), backend.array(target), edges, changes, first)

    new = rows[first:]
    seen = np.vstack([earlier, new]).astype(float)
    mean = seen.mean(axis=0)
    centred, on_host = rows - mean, moments.on_host()
    assert_allclose(on_host.mean, mean, atol=1e-14)
    assert_allclose(on_host.variance, seen.var(0, ddof=1), atol=1e-14)
    changed = np.diff(new, axis=0) != 0 if len(new) > 1 else new != 0
    assert (backend.host(changes) - 1 == changed.sum(axis=0)).all()
    assert found.variance == pytest.approx(seen.var(0, ddof=1).sum())
    assert found.mean_square == pytest.approx(mean @ mean)
    assert found.error_square == pytest.approx((mean - target) @ (mean - target))
    assert_allclose(found.squares, (rows**2).sum(axis=1))
    assert_allclose(found.lagged, (centred * np.roll(centred, 1, axis=0)).sum(axis=1), atol=1e-9)
    assert_allclose(found.along_mean, centred @ mean, atol=1e-9)
    assert_allclose(found.along_error, centred @ (mean - target), atol=1e-9)
    leaves = [part.sum(axis=1) for part in np.split(centred**2, edges[1:-1], axis=1)]
    assert_allclose(found.leaf_spreads, leaves)
    assert_allclose(found.spreads, np.sum(leaves, axis=0))
