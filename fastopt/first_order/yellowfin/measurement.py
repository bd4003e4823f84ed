"""The read-only pass that comes before a YellowFin step."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from fastopt.first_order.clipping import fetch, joint_norm
from fastopt.first_order.guard import Gather, Indices
from fastopt.first_order.pending import PendingStep
from fastopt_kernels.arrays import Array
from fastopt_kernels.interface.norms import NORMS


class Measurement(NamedTuple):
    """One pass over the gradient g and its running average b."""

    norm: float  # ‖g‖
    product: float  # g·b
    average_square: float  # b·b
    density: float  # The share of g that is not zero.


class _Sums(NamedTuple):
    """Those of `Norms.measure` over part of the gradient, and that part's size."""

    norm: float = 0.0
    product: float = 0.0
    average_square: float = 0.0
    nonzeros: float = 0.0
    size: float = 0.0


def measure(pending: PendingStep, gather: Gather) -> Measurement:
    sums = _joined(gather(partial(_sums_of, pending)))
    density = sums.nonzeros / max(sums.size, 1)
    return Measurement(sums.norm, sums.product, sums.average_square, density)


def _sums_of(pending: PendingStep, indices: Indices) -> _Sums:
    call, results, sizes = pending.call, [], []
    for batch, grads in pending.work_of(indices):
        averages: Sequence[Array] = batch.slots["grad_avg"]
        if not batch.dense:
            averages = list(map(call.conformed, averages, batch.params))
        wide = grads if grads.dtype.itemsize > 2 else list(map(call.conformed, grads, batch.params))
        results.append(NORMS.on(call.backend).measure(wide, averages))
        sizes.append(sum(grads.sizes.tolist()))
    return _joined([[*row, size] for row, size in zip(fetch(call, results), sizes, strict=True)])


def _joined(parts: Sequence[Sequence[float]]) -> _Sums:
    if len(parts) == 1:
        return _Sums(*parts[0])
    norms, *others = zip(_Sums(), *parts, strict=True)
    return _Sums(joint_norm(norms), *map(sum, others))
