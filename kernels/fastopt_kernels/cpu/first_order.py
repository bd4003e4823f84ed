"""One vectorised, threaded loop that applies any first-order formula to any number of tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, cast

import numba
import numpy as np
from numba.extending import overload, register_jitable

from fastopt_kernels.arrays import Array
from fastopt_kernels.cpu.pointers import data_addresses, piece, tensor_at
from fastopt_kernels.cpu.runtime import Compiled, kernel
from fastopt_kernels.cpu.threads import parallel_for, thread_count
from fastopt_kernels.formulas import first_order as formulas
from fastopt_kernels.formulas.storage import as_tuple, flushed, load_each, narrowed, store_each
from fastopt_kernels.interface.first_order import Coefficients, split_scale
from fastopt_kernels.table import address_table

_THREADED_FROM = 1 << 18
_CACHE_LINE = 64

Addresses = tuple[int, ...]
Ids = tuple[int, ...]


def step(coefficients: Coefficients, grad: Array, written: Sequence[Array]) -> None:
    size = grad.size
    threads = 1 if size < _THREADED_FROM else thread_count(size, _THREADED_FROM)
    sweep = _entry_point(type(coefficients), grad.dtype, len(written))
    sweep(coefficients, 1.0, id(grad), tuple(map(id, written)), size, threads)


@functools.cache
def _entry_point(rule: Any, dtype: np.dtype[Any], roles: int) -> Compiled:
    """One specialisation of a kernel. Numba takes longer to find it than to step 1000 elements."""
    coefficients = numba.types.NamedUniTuple(numba.float64, len(rule._fields), rule)
    scalar, integer = numba.from_dtype(dtype), numba.int64
    types = (coefficients, scalar, integer, numba.types.UniTuple(integer, roles), integer, integer)
    return cast(Compiled, cast(Any, _step_one).compile(types))


def step_many(
    coefficients: Sequence[Coefficients],
    choices: Sequence[int],
    grads: Sequence[Array],
    written: Sequence[Sequence[Array]],
    grad_scale: float,
) -> None:
    table = address_table(grads, *written)
    _step_table(
        coefficients[0],
        (0,) * len(written),
        np.array(coefficients, np.float64),
        np.array(choices, np.int64),
        np.array(split_scale(grad_scale), written[0][0].dtype),
        table,
        thread_count(int(table[0, -1]), _THREADED_FROM),
    )


@kernel
def _sweep(
    coefficients: Coefficients,
    scale: float,
    further_scale: float,
    grad: int,
    written: Addresses,
    start: int,
    stop: int,
) -> None:
    """Step a range of one tensor. The scales have the arrays' dtype, and so tell it."""
    c = narrowed(coefficients, scale)
    # Large NumPy arrays all start 16 bytes into a cache line, which vector loads would straddle.
    width = np.finfo(scale).bits // 8
    aligned = min(stop, start + -(written[0] + start * width) % _CACHE_LINE // width)
    for first, end in ((start, aligned), (aligned, stop)):
        for i in range(first, end):
            g = load_each((grad,), i, scale)[0] * scale * further_scale
            values = _apply_formula(c, g, load_each(written, i, scale))
            store_each(written, i, flushed(c, values), scale)


@kernel
def _step_one(
    c: Coefficients, one: float, grad: int, written: Ids, size: int, threads: int
) -> None:
    arguments = (c, one, one, data_addresses((grad,))[0], data_addresses(written))
    parallel_for(threads, size, _sweep, arguments)


@kernel
def _step_table(
    rule: Coefficients,
    roles: Addresses,
    coefficients: Array,
    choices: Array,
    scales: Array,
    table: Array,
    threads: int,
) -> None:
    arguments = (rule, roles, coefficients, choices, scales, table)
    parallel_for(threads, table[0, -1], _sweep_table, arguments)


@kernel
def _sweep_table(
    rule: Coefficients,
    roles: Addresses,
    coefficients: Array,
    choices: Array,
    scales: Array,
    table: Array,
    start: int,
    stop: int,
) -> None:
    """Step a range of the long array. The types of `rule` and `roles` pick the formula."""
    for tensor in range(tensor_at(table, start), tensor_at(table, stop - 1) + 1):
        first, end = piece(table, tensor, start, stop)
        c = as_tuple(coefficients[choices[tensor]], rule)
        written = as_tuple(table[2:, tensor], roles)
        _sweep(c, scales[0], scales[1], table[1, tensor], written, first, end)


def _apply_formula(c: Any, g: Any, values: Any) -> Any:
    """Stands, in compiled code, for the formula that the arguments' types select."""
    raise NotImplementedError("only compiled code may call this")


@overload(_apply_formula)
def _select_formula(c, g, values):  # type: ignore[no-untyped-def]  # Numba compares annotations.
    # Passing the formula as an argument instead would defeat the disk cache.
    formula = register_jitable(error_model="numpy")(
        formulas.FORMULAS[c.instance_class, len(values)]
    )
    return lambda c, g, values: formula(c, g, *values)
