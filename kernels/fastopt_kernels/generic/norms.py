"""Reductions and scaling over many tensors at once."""

from __future__ import annotations

from collections.abc import Sequence

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.generic.rounding import store, widened
from fastopt_kernels.generic.sums import euclidean_norm
from fastopt_kernels.interface.first_order import split_scale


@ieee_silently
def global_norm(arrays: Sequence[Array]) -> Array:
    norms = [euclidean_norm(widened(array)) for array in arrays]
    return euclidean_norm(namespace(arrays[0]).stack(norms))


@ieee_silently
def scale(arrays: Sequence[Array], factor: float) -> None:
    first, second = split_scale(factor)
    for array in arrays:
        store(array, widened(array) * first * second)


@ieee_silently
def measure(grads: Sequence[Array], averages: Sequence[Array]) -> Array:
    pairs = list(zip(grads, averages, strict=True))
    return namespace(grads[0]).stack(
        [
            global_norm(grads),
            sum((g.astype("float64") * b).sum() for g, b in pairs),
            sum((b.astype("float64") * b).sum() for b in averages),
            sum((g != 0).sum().astype("float64") for g in grads),
        ]
    )
