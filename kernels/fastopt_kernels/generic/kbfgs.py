"""The passes over a layer's matrices that K-BFGS makes between its matrix products."""

from __future__ import annotations

from typing import Any

from fastopt_kernels.arrays import Array, ieee_silently, namespace
from fastopt_kernels.interface.kbfgs import Blend


@ieee_silently
def column_means(rows: Array, means: Array, fault: Array) -> None:
    means[...] = rows.sum(axis=0, dtype="float64") / len(rows)
    _check(means, fault)


@ieee_silently
def average_inputs(
    new: Array, old: Array, gram: Array, means: Array, c: Blend, fault: Array
) -> None:
    k = len(gram)
    new[...] = c.keep * old
    new[:k, :k] += c.gain * gram[:, :k]
    if k < len(new):
        border = c.extra_gain * means.astype(new.dtype)
        new[k] += border
        new[:k, k] += border[:k]
    new[...] = _flushed(new, c)
    _check(new, fault)


@ieee_silently
def average_gradient(
    new: Array, old: Array, offset: int, gradient: Array, block: Array, c: Blend, fault: Array
) -> None:
    columns = slice(offset, offset + block.shape[1])
    average = c.keep * old[:, columns] + c.gain * gradient + c.extra_gain * block
    new[:, columns] = _flushed(average, c)
    _check(new[:, columns], fault)


@ieee_silently
def descend(block: Array, direction: Array, offset: int, lr: Any, fault: Array) -> None:
    block[...] = block - lr * direction[:, offset : offset + block.shape[1]]
    _check(block, fault)


def _flushed(values: Array, c: Blend) -> Array:
    return namespace(values).where(abs(values) < c.tiny, 0, values)


def _check(values: Array, fault: Array) -> None:
    xp = namespace(values)
    fault[...] = xp.where(xp.isfinite(values).all(), fault, 1)
