import numpy as np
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
    np.testing.assert_allclose(merged.mean - 1e9, centred.mean(0), rtol=1e-6)
    np.testing.assert_allclose(merged.variance, centred.var(0, ddof=1), rtol=1e-12)
    np.testing.assert_allclose(merged.kurtosis, stats.kurtosis(centred, fisher=False), rtol=1e-11)
    np.testing.assert_allclose(merged.skewness, stats.skew(centred), rtol=1e-11)
