"""Whether a back end gives what `generic` gives."""

import numpy as np

from fastopt_kernels.arrays import Array, is_device_array, to_host
from fastopt_kernels.dtypes import SIXTEEN_BIT
from fastopt_kernels.interface import Backend
from fastopt_kernels.selfcheck import SelfCheck

TOLERANCE = 256
"""In units of the dtype's epsilon, times the largest entry of the expected array."""


def disagreement(case: SelfCheck, backend: Backend, dtype: str) -> str | None:
    """How a back end's result differs from that of `generic` on the host, or None if it agrees."""
    found, expected = _leaves(case.run(backend, dtype)), _leaves(case.run("generic", dtype))
    if len(found) != len(expected) or not found:
        return f"it gave {len(found)} results, and generic gave {len(expected)}"
    tolerance = TOLERANCE * float(np.finfo(dtype).eps)
    for position, pair in enumerate(zip(found, expected, strict=True)):
        if difference := _difference(*pair, tolerance):
            return f"result {position} {difference}"
    return None


def _leaves(result: object) -> list[Array]:
    if isinstance(result, (tuple, list)):
        return [leaf for item in result for leaf in _leaves(item)]
    if result is None:
        return []
    return [to_host(result) if is_device_array(result) else np.asarray(result)]


def _difference(found: Array, expected: Array, tolerance: float) -> str | None:
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype}{list(found.shape)}, not {expected.dtype}{list(expected.shape)}"
    if expected.dtype in SIXTEEN_BIT:  # A difference in float32's last bit can tip a rounding.
        apart = abs(found.view("uint16").astype(int) - expected.view("uint16"))
        agrees = apart <= (1 if np.count_nonzero(apart) <= 1 + apart.size // 100 else 0)
    elif expected.dtype.kind == "f":
        scale = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
        agrees = np.isclose(found, expected, rtol=0, atol=tolerance * scale, equal_nan=True)
    else:
        agrees = found == expected
    if np.all(agrees):
        return None
    index = np.unravel_index(np.argmin(agrees), found.shape)
    return f"holds {found[index]} at {list(map(int, index))}, not {expected[index]}"
