"""Runs a kernel on every thread of another library's OpenMP team."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_WORD, _INT, _VOID = ir.IntType(64), ir.IntType(32), ir.VoidType()


@intrinsic  # type: ignore[untyped-decorator]
def on_each_thread(_: Any, start: Any, size: Any, body: Any, argument: Any) -> Any:
    """Have a team call `body(argument)`, which must not raise, and wait for all its threads.

    Args:
        start: The address of `GOMP_parallel`.
        size: How many threads the team has, this one included.
    """
    compiled = body.dispatcher.get_compile_result(types.void(types.int64))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        name = builder.module.get_unique_name(f"{builder.function.name}.openmp")
        entry = ir.Function(builder.module, ir.FunctionType(_VOID, [_WORD]), name)
        entry.linkage = "internal"
        inner = ir.IRBuilder(entry.append_basic_block())
        context.add_linking_libs([compiled.library])
        context.call_internal_no_propagate(inner, compiled.fndesc, compiled.signature, entry.args)
        inner.ret_void()

        start_type = ir.FunctionType(_VOID, [entry.type, _WORD, _INT, _INT])
        arguments = [entry, values[3], builder.trunc(values[1], _INT), _INT(0)]
        builder.call(builder.inttoptr(values[0], start_type.as_pointer()), arguments)

    return types.void(types.int64, types.int64, body, types.int64), generate
