"""The norm of many arrays taken together, and clipping by it (Pascanu et al., 2013)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from fastopt import _checks
from fastopt._atomic import uninterrupted
from fastopt._intake import Call, plain_leaves
from fastopt.first_order.structure import Structure
from fastopt_kernels.arrays import Array, is_dense, to_host
from fastopt_kernels.interface.norms import NORMS
from fastopt_kernels.table import Column


def global_norm(arrays: Any) -> float:
    """The Euclidean norm of all the arrays' elements together.

    Squares are summed in float64, and scaled where they must be, so the result overflows only if
    it does not fit in a float64.

    Args:
        arrays: An array, or nested dicts, lists and tuples of them. A None is passed over.

    Example:
        >>> import fastopt, numpy as np
        >>> fastopt.global_norm([np.array([3.0]), np.array([[0.0, 4.0]])])
        5.0
    """
    plain = plain_leaves(arrays, written=False)
    named = {} if plain else _named(arrays)
    with Call(**named) as call:
        views = plain or [call.read(*each, any_layout=True, narrow=True) for each in named.items()]
        return _norm(call, _by_dtype(_densified(call, views)))


def clip_by_global_norm(arrays: Any, max_norm: float) -> float:
    """Scale the arrays in place by max_norm / max(norm, max_norm), and return the norm before.

    This is TensorFlow's factor: arrays within the limit keep their bits. PyTorch adds 1e-6 to
    the norm. If the norm is infinite or NaN, it is returned and the arrays are left alone. 16-bit
    values are rounded to the nearest.

    Args:
        arrays: An array, or nested dicts, lists and tuples of them. A None is passed over.
        max_norm: The limit, above zero.

    Example:
        >>> import fastopt, numpy as np
        >>> grad = np.array([3.0, 4.0])
        >>> fastopt.clip_by_global_norm(grad, 2.5), grad
        (5.0, array([1.5, 2. ]))
    """
    max_norm = _checks.number("max_norm", max_norm, above=0, finite=False)
    plain = plain_leaves(arrays, written=True)
    named = {} if plain else _named(arrays)
    with Call(**named) as call:
        views = plain or [call.written(*each, narrow=True) for each in named.items()]
        call.refuse_overlaps()
        dense = _densified(call, views)
        groups = _by_dtype(dense)
        norm = _norm(call, groups)
        if max_norm < norm < math.inf:
            with uninterrupted():
                for group in groups:
                    NORMS.on(call.backend).scale(group, clip_factor(norm, max_norm))
                for view, scaled in zip(views, dense, strict=True):
                    if scaled is not view:
                        call.copy(scaled, view)
        else:
            call.nothing_written()
        return norm


def clip_factor(norm: float, max_norm: float) -> float:
    return max_norm / norm if norm > max_norm else 1.0


def fetch(call: Call, results: Sequence[Array]) -> list[Any]:
    """Several kernels' small results as Python numbers, with one wait for the device."""
    if call.device is None or len(results) < 2:
        return [to_host(result).tolist() for result in results]
    return list(to_host(call.xp.stack(results)).tolist())


def joint_norm(norms: Sequence[float]) -> float:
    """The norm of several parts, from theirs. `hypot` alone would let an infinity hide a NaN."""
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _named(arrays: Any) -> dict[str, Any]:
    structure = Structure("arrays", arrays)
    entries = zip(structure.tree.labels("arrays"), structure.values, strict=True)
    return {name: value for name, value in entries if value is not None}


def _densified(call: Call, arrays: list[Array]) -> list[Array]:
    return [a if is_dense(a) else call.copy(a, call.xp.empty_like(a)) for a in arrays]


def _norm(call: Call, groups: list[Column]) -> float:
    norms = [NORMS.on(call.backend).global_norm(group) for group in groups]
    return joint_norm(fetch(call, norms))


def _by_dtype(arrays: list[Array]) -> list[Column]:
    """The arrays that one kernel call can take together."""
    groups: dict[object, list[Array]] = {}
    for array in arrays:
        groups.setdefault(array.dtype, []).append(array)
    return list(map(Column.of, groups.values()))
