"""16-bit arrays for tests. ml_dtypes and NumPy do the conversions, so that ours can be checked."""

import numpy as np

from tests.support.optional import need


def dtype_named(name):
    return np.dtype(need("ml_dtypes").bfloat16 if name == "bfloat16" else name)


def stored(backend, values, name):
    """A back end's array of the values that this dtype holds nearest to these."""
    with np.errstate(all="ignore"):
        host = np.array(values).astype(dtype_named(name))
    return backend.array(host.view(f"u{host.itemsize}")).view(host.dtype)


def bits(backend, array):
    return backend.host(array).view(f"u{array.itemsize}")


def floats(backend, array):
    with np.errstate(all="ignore"):
        return backend.host(array).astype("float64")
