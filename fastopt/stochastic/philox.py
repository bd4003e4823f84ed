"""A view of the memory in which NumPy's Philox keeps its state.

Assigning `Philox.state` parses a dict, which costs a third as much as a cheap gradient. Restoring a
copy of this memory does the same several times faster. NumPy does not promise its layout, so the
layout is found by experiment, and the view is offered only if it passes a test.
"""

from __future__ import annotations

import ctypes
import functools

import numpy as np


def state_words(bits: np.random.Philox) -> memoryview | None:
    """The state as 64-bit words, of which the last four are the counter; None if that is not so.

    The view is valid for as long as `bits` lives.
    """
    layout = _layout()
    return None if layout is None else _words(bits, *layout)


@functools.cache
def _layout() -> tuple[int, int] | None:
    """The state's offset in the object, and its length in words."""
    marks = [0x1111_2222_3333 + word for word in range(4)]
    bits = np.random.Philox(key=1, counter=marks)
    offset = bits.ctypes.state_address - id(bits)
    room = type(bits).__basicsize__ - offset
    if offset < 0 or room <= 0:
        return None
    found = _words(bits, offset, room // 8).tobytes().find(np.array(marks, np.uint64).tobytes())
    if found < 0 or found % 8:
        return None
    layout = (offset, found // 8 + len(marks))
    words, before = _words(bits, *layout), repr(bits.state)
    saved = memoryview(words.tobytes()).cast("Q")
    # This leaves words, and half of one, in the buffers.
    np.random.Generator(bits).integers(1 << 32, size=3, dtype=np.uint32)
    words[:] = saved
    return layout if repr(bits.state) == before else None


def _words(bits: np.random.Philox, offset: int, count: int) -> memoryview:
    memory = (ctypes.c_char * (8 * count)).from_address(id(bits) + offset)
    return memoryview(memory).cast("B").cast("Q")
