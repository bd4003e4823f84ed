"""The inner loop over four rows of a packed triangle, in explicit SIMD vectors.

A product must have the same bits whether or not its pass also makes an update. Left to vectorise
the two loops, LLVM might order their sums differently.
"""

from __future__ import annotations

from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from fastopt_kernels.cpu.lanes import align_stack, call_llvm
from fastopt_kernels.cpu.simd import WIDTH, Elements, RunningSum, doubles


def _loop(*, updates: bool) -> Any:
    def typed(
        _: Any, lower: Any, factors: Any, v: Any, sums: Any, row: Any, start: Any, stop: Any
    ) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
            arrays = [
                context.make_array(kind)(context, builder, value)
                for kind, value in zip(signature.args[:4], values[:4], strict=True)
            ]
            lower, s, v, sums = (Elements(builder, array.data) for array in arrays)
            factors = (s, s.after(arrays[2].nitems)) if updates else None
            _emit(builder, lower, factors, v, sums, *values[4:])

        return types.void(lower, factors, v, sums, *[types.int64] * 3), generate

    return intrinsic(typed)


def _emit(
    builder: Any,
    lower: Elements,
    factors: tuple[Elements, Elements] | None,
    v: Elements,
    sums: Elements,
    first_row: Any,
    start: Any,
    stop: Any,
) -> None:
    index = first_row.type
    rows = [builder.add(first_row, index(offset)) for offset in range(4)]
    starts = [builder.ashr(builder.mul(i, builder.sub(i, index(1))), index(1)) for i in rows]
    v_rows = [v.repeated(i) for i in rows]
    factor_rows = [[factor.repeated(i) for factor in factors or ()] for i in rows]
    row_sums = [RunningSum(builder) for _ in rows]
    align_stack(builder)

    with cgutils.for_range_slice(builder, start, stop, index(WIDTH)) as (j, _):
        entries = [lower.after(row_start).load(j) for row_start in starts]
        v_j, column_sums = v.load(j), sums.load(j)
        if factors:
            s_j, w_j = (factor.load(j) for factor in factors)
            for r, (s_i, w_i) in enumerate(factor_rows):
                change = call_llvm("fmuladd", builder, s_i, w_j, builder.fmul(w_i, s_j))
                entries[r] = builder.fadd(entries[r], change)
                lower.after(starts[r]).store(j, entries[r])
        for entry, v_i, row_sum in zip(entries, v_rows, row_sums, strict=True):
            wide = builder.fpext(entry, doubles(WIDTH))
            row_sum.add(wide, v_j)
            column_sums = call_llvm("fmuladd", builder, wide, v_i, column_sums)
        sums.store(j, column_sums)

    for i, row_sum in zip(rows, row_sums, strict=True):
        builder.store(builder.fadd(row_sum.total(), builder.load(sums.at(i))), sums.at(i))


multiply_four = _loop(updates=False)
"""In a kernel, `multiply_four(lower, factors, v, sums, row, start, stop)` adds to `sums` what the
four rows from `row` on give to H v, in the columns from `start` to `stop`, and so does their mirror
image. `WIDTH` divides `stop - start`. v and `sums` are float64, and `factors` is ignored."""

update_and_multiply_four = _loop(updates=True)
"""The same, once it has added s wᵀ + w sᵀ to those entries."""
