"""A SIMD vector of floats as a Numba type, on which the first-order formulas run unchanged.

LLVM vectorises a loop only by computing both sides of each branch, which would double the cost of
Adam for the sake of a rare overflow. With explicit vectors, a branch stays a branch.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from fastopt_kernels.formulas import elementwise
from fastopt_kernels.formulas.storage import broadcast, select_lanes

LANES = 32  # Several registers, whose square roots and divisions overlap.


class Lanes(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


@intrinsic  # type: ignore[untyped-decorator]
def lanes_of(_: Any, like: Any) -> Any:
    """A value whose type makes `load_step` load vectors of such scalars."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        align_stack(builder)
        return _broadcast(builder, values[0])

    return Lanes(like)(like), generate


def align_stack(builder: Any) -> None:
    """Otherwise a spilled register may straddle two pages, which can double the time."""
    # An aligned variable makes LLVM do it. The empty assembly keeps the variable alive.
    aligned = cgutils.alloca_once(builder, cgutils.int32_t)
    aligned.align = 64
    builder.asm(ir.FunctionType(ir.VoidType(), [aligned.type]), "", "r", [aligned], True)


def _broadcast(builder: Any, value: Any) -> Any:
    return value if isinstance(value.type, ir.VectorType) else broadcast(builder, value, LANES)


def _bits(builder: Any, vector: Any) -> Any:
    width = 32 if vector.type.element == ir.FloatType() else 64
    return builder.bitcast(vector, ir.VectorType(ir.IntType(width), LANES))


def call_llvm(name: str, builder: Any, *values: Any) -> Any:
    """One of LLVM's own functions, whose result has its arguments' type."""
    kind = values[0].type
    suffix = (
        f"v{kind.count}{kind.element.intrinsic_name}" if hasattr(kind, "element") else str(kind)
    )
    signature = ir.FunctionType(kind, [kind] * len(values))
    function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.{suffix}")
    return builder.call(function, values)


def _no_sign_bit(builder: Any, vector: Any) -> Any:
    """The lanes are first gathered into 256 bits, whose signs x86 tests in one instruction."""
    bits = _bits(builder, vector)
    count = 256 // bits.type.element.width
    parts = [select_lanes(builder, bits, range(i, i + count)) for i in range(0, LANES, count)]
    gathered = reduce(builder.or_, parts)
    signs = builder.bitcast(builder.icmp_signed("<", gathered, gathered.type(0)), ir.IntType(count))
    clear = builder.icmp_unsigned("==", signs, signs.type(0))
    return call_llvm("expect", builder, clear, cgutils.true_bit)


def _larger(builder: Any, total: Any, other: Any) -> Any:
    """As unsigned integers, sums are in order, the outgrown ones too, once -0 has become 0."""
    other = builder.fadd(other, other.type(0))
    largest = call_llvm("umax", builder, _bits(builder, total), _bits(builder, other))
    return builder.bitcast(largest, total.type)


def _define(function: Any, arity: int, emit: Callable[..., Any], result: Any = None) -> None:
    """Let `function` take vectors, and scalars beside them. It gives `result`, or a vector."""

    def typer(a: Any, b: Any = None, c: Any = None) -> Any:
        if any(isinstance(argument, Lanes) for argument in (a, b, c)):
            last = (a, b, c)[arity - 1]
            return result or Lanes(getattr(last, "dtype", last))
        return None

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return emit(builder, *(_broadcast(builder, value) for value in values[:arity]))

    type_callable(function)(
        lambda _: (lambda a: typer(a), lambda a, b: typer(a, b), typer)[arity - 1]
    )
    for kinds in itertools.product((Lanes, types.Float), repeat=arity):
        if Lanes in kinds:
            lower_builtin(function, *kinds)(generate)


_MASK = Lanes(types.boolean)
_define(operator.add, 2, ir.IRBuilder.fadd)
_define(operator.sub, 2, ir.IRBuilder.fsub)
_define(operator.mul, 2, ir.IRBuilder.fmul)
_define(operator.truediv, 2, ir.IRBuilder.fdiv)
_define(operator.neg, 1, ir.IRBuilder.fneg)
_define(operator.and_, 2, ir.IRBuilder.and_)
_define(operator.lt, 2, lambda builder, a, b: builder.fcmp_ordered("<", a, b), _MASK)
_define(operator.gt, 2, lambda builder, a, b: builder.fcmp_ordered(">", a, b), _MASK)
_define(abs, 1, partial(call_llvm, "fabs"))
_define(elementwise.sqrt, 1, partial(call_llvm, "sqrt"))
_define(elementwise.where, 3, ir.IRBuilder.select)
_define(elementwise.none_negative, 1, _no_sign_bit, types.boolean)
_define(elementwise.larger_sum, 2, _larger)
