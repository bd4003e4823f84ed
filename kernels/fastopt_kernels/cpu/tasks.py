"""A kernel and its arguments as two addresses, so that any thread can run a range of its work."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_TASK_ARGUMENTS = (types.int64,) * 3  # Where the kernel's arguments lie, and the range.


def build_task(context: Any, builder: Any, body: Any, given: Any, arguments: Any) -> list[Any]:
    """Generate a function that calls `body(*arguments, first, end)`.

    Returns:
        Its address, and that of the arguments. These lie on the stack, and hold no references.
    """
    wanted = types.Tuple([types.unliteral(argument) for argument in given])
    signature = body.get_call_type(context.typing_context, (*wanted, types.int64, types.int64), {})
    values = zip(cgutils.unpack_tuple(builder, arguments), given, wanted, strict=True)
    borrowed = [_borrowed(context, builder, *each) for each in values]
    place = cgutils.alloca_once_value(builder, context.make_tuple(builder, wanted, borrowed))

    name = builder.module.get_unique_name(f"{builder.function.name}.task")
    task = ir.Function(builder.module, _task_type(context), name)
    task.linkage = "internal"
    task.attributes.add("noinline")  # A second copy might order its sums differently.
    inner = ir.IRBuilder(task.append_basic_block())
    address, first, end = context.call_conv.get_arguments(task)
    unpacked = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(address, place.type)))
    context.get_function(body, signature)(inner, [*unpacked, first, end])
    context.call_conv.return_native_none(inner)
    return [builder.ptrtoint(pointer, ir.IntType(64)) for pointer in (task, place)]


@intrinsic  # type: ignore[untyped-decorator]
def run_task(_: Any, task: Any, arguments: Any, first: Any, end: Any) -> Any:
    """Run a range of a task, and say whether that went without an exception."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], _task_type(context).as_pointer())
        call = context.call_conv.call_function
        status, _ = call(builder, function, types.none, _TASK_ARGUMENTS, values[1:])
        return builder.not_(status.is_error)

    return types.boolean(types.int64, *_TASK_ARGUMENTS), generate


def _task_type(context: Any) -> Any:
    return context.call_conv.get_function_type(types.none, _TASK_ARGUMENTS)


def _borrowed(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
    """An array loses its reference count, which threads would fight over whenever they slice it."""
    if not isinstance(given, types.Array):
        return context.cast(builder, value, given, wanted)
    array = context.make_array(given)(context, builder, value)
    array.meminfo = cgutils.get_null_value(array.meminfo.type)
    return array._getvalue()
