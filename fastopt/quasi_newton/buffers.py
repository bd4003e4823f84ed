"""Arrays that an object keeps and writes, as they come back from a pickle or a saved state."""

from typing import Any

import numpy as np

from fastopt._state.fields import SavedFields
from fastopt_kernels.arrays import Array, namespace
from fastopt_kernels.interface.lbfgs import Ring
from fastopt_kernels.interface.packed import Triangle


class OwnsBuffers:
    """Copies its host arrays when it is unpickled: joblib maps large ones read-only, or shared."""

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update({name: _owned(value) for name, value in attributes.items()})


def read_like(saved: SavedFields, key: str, like: Array) -> Array:
    """A copy of a saved array, which must be finite, with the shape, dtype and device of `like`."""
    array = saved.array(key, shape=like.shape, dtype=like.dtype)
    if not np.isfinite(array).all():
        raise ValueError(f"{saved.name}[{key!r}] has entries that are not finite")
    return namespace(like).asarray(array)


def _owned(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.require(value, requirements=["OWNDATA", "WRITEABLE", "ENSUREARRAY"])
    if isinstance(value, list):
        return [_owned(item) for item in value]
    return type(value)(*map(_owned, value)) if isinstance(value, (Ring, Triangle)) else value
