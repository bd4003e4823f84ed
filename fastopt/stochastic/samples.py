"""Gradient samples, with their named parts."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastopt._workers.errors import SampleValueError, SamplingError
from fastopt.stochastic.layout import Layout
from fastopt_kernels.arrays import Array, ieee_silently, namespace, to_host

_CANCELLED = 100  # How many roundings of the largest component a small one may be off by.


class Samples(NamedTuple):
    """Consecutive samples, one flat vector to a row.

    Attributes:
        total: The gradients, of shape (k, n).
        parts: Each named part, shaped likewise. It is empty if the function returns one array.
    """

    total: Array
    parts: dict[str, Array]

    @staticmethod
    def join(chunks: Sequence[Samples]) -> Samples:
        """The rows of all these, in order."""
        first = chunks[0]
        if len(chunks) == 1:
            return first
        for chunk in chunks:
            if chunk.parts or first.parts:
                require_same_parts(first.parts, chunk.parts)
        concatenate = namespace(first.total).concatenate
        return Samples(
            concatenate([chunk.total for chunk in chunks]),
            {name: concatenate([chunk.parts[name] for chunk in chunks]) for name in first.parts},
        )

    def first(self, count: int) -> Samples:
        """The first so many rows."""
        if count == len(self.total):
            return self
        return Samples(
            self.total[:count], {name: rows[:count] for name, rows in self.parts.items()}
        )

    def require_finite(self, layout: Layout, step: int, start: int = 0, name: str = "grad") -> None:
        """Raise for the first sample that holds NaN or infinity. Row 0 is sample `start`."""
        isfinite = namespace(self.total).isfinite
        suspects = {f" of part {part!r}": rows for part, rows in self.parts.items()}
        faults = []
        for where, rows in {**suspects, "": self.total}.items():
            if not isfinite(rows).all():
                rows = to_host(rows)
                row, column = divmod(int(np.isfinite(rows).argmin()), rows.shape[1])
                place = f"flat index {layout.describe(column)}{where}"
                faults.append((row, f"{rows[row, column]} at {place}"))
        if faults:
            row, what = min(faults, key=lambda fault: fault[0])
            raise SamplingError(f"{name} returned {what}", step=step, sample=start + row)


class Parts(dict[str, Any]):
    """Named parts that add up to a gradient, each shaped like x. Each is measured too.

    Where x is one array, a plain dict serves as well.

    Example:
        >>> import fastopt, numpy as np
        >>> def grad(x, rng):
        ...     return fastopt.Parts(pull=x, noise={"w": rng.standard_normal(2)})
        >>> run = fastopt.stochastic_adam(grad, {"w": np.ones(2)}, 3, n_samples=8)
        >>> run.parts["pull"].mean_variance
        array([0., 0., 0.])
    """

    def __init__(self, /, **parts: Any) -> None:
        super().__init__(parts)


class StatedTotal(NamedTuple):
    """A sample whose total is taken as given, instead of being summed from its parts."""

    total: Any
    parts: dict[str, Any]


def all_finite(values: Array) -> bool:
    if type(values) is np.ndarray:  # Counting takes half the time of `all` on a short array.
        return bool(np.count_nonzero(np.isfinite(values)) == values.size)
    return bool(namespace(values).isfinite(values).all())


def require_same_parts(earlier: Collection[str], later: Collection[str]) -> None:
    """Raise unless two samples have the same part names, in any order."""
    if set(earlier) != set(later):
        raise SampleValueError(
            f"a sample has {_describe(later)}, but an earlier one had {_describe(earlier)}; "
            "all must have the same"
        )


@ieee_silently
def alike(rows: Array, other: Array, dtype: Any = None, *, summed: bool = False) -> bool:
    """Whether host rows, or their sum, equal `other` but for rounding.

    That differs between machines and thread counts. It is judged by each component's own size, and
    by the largest, from which a small one may have cancelled.
    """
    sizes = np.nan_to_num(np.abs(rows, dtype=np.float64), posinf=0)
    eps = float(np.finfo(dtype or rows.dtype).eps)
    if summed:
        rows, sizes = rows.sum(axis=0, dtype=np.float64), sizes.sum(axis=0)
    tolerance = eps**0.5 * sizes + _CANCELLED * eps * sizes.max()
    return bool(np.isclose(rows, other, rtol=0, atol=tolerance, equal_nan=True).all())


def _describe(names: Collection[str]) -> str:
    return f"the parts {', '.join(map(repr, names))}" if names else "no named parts"
