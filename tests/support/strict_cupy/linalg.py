"""`cupy.linalg`. Where NumPy raises for a singular matrix, cuSOLVER quietly gives NaN."""

import numpy as np

from tests.support.strict_cupy._array import on_device


def _nan_on_failure(function):
    def call(*arrays):
        try:
            return function(*arrays)
        except np.linalg.LinAlgError:
            return np.full_like(arrays[-1], np.nan)

    return call


cholesky = on_device(_nan_on_failure(np.linalg.cholesky))
inv = on_device(_nan_on_failure(np.linalg.inv))
solve = on_device(_nan_on_failure(np.linalg.solve))
eigh = on_device(np.linalg.eigh)
eigvalsh = on_device(np.linalg.eigvalsh)
norm = on_device(np.linalg.norm)
qr = on_device(np.linalg.qr)
svd = on_device(np.linalg.svd)
