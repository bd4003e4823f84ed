"""What compiled code needs to synchronise threads, which Numba offers only on a GPU.

Each operation is on the int64 at an address, and is sequentially consistent.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_ORDER = "seq_cst"
_WORD = types.int64

# CPython's locks are portable, need no GIL, and may be released by any thread.
acquire = types.ExternalFunction("PyThread_acquire_lock", types.intc(types.intp, types.intc))
release = types.ExternalFunction("PyThread_release_lock", types.void(types.intp))


def _word_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def load(_: Any, address: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(_word_at(builder, arguments[0]), _ORDER, 8)

    return _WORD(_WORD), generate


def _read_modify_write(operation: str) -> Any:
    def typed(_: Any, address: Any, value: Any) -> Any:
        def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            word = _word_at(builder, arguments[0])
            return builder.atomic_rmw(operation, word, arguments[1], _ORDER)

        return _WORD(_WORD, _WORD), generate

    return intrinsic(typed)


exchange = _read_modify_write("xchg")
"""Store a value, and return the one before."""

fetch_add = _read_modify_write("add")
"""Add a value, and return the one before."""


@intrinsic  # type: ignore[untyped-decorator]
def compare_and_swap(_: Any, address: Any, expected: Any, value: Any) -> Any:
    """Store a value if the word is as expected, and say whether it was."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        outcome = builder.cmpxchg(_word_at(builder, arguments[0]), *arguments[1:], _ORDER)
        return builder.extract_value(outcome, 1)

    return types.boolean(_WORD, _WORD, _WORD), generate


@intrinsic  # type: ignore[untyped-decorator]
def pause(_: Any) -> Any:
    """Tell the core that this is a spin loop, so that it favours its other hardware thread."""

    def generate(_context: Any, builder: Any, _signature: Any, _arguments: Any) -> None:
        if builder.module.triple.startswith("x86_64"):
            kind = ir.FunctionType(ir.VoidType(), [])
            builder.call(builder.module.declare_intrinsic("llvm.x86.sse2.pause", fnty=kind), [])

    return types.void(), generate
