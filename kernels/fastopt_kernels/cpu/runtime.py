"""How CPU kernels are compiled. `threads.py` spreads them over the cores."""

import functools
from collections.abc import Callable
from typing import Any

import numba

from fastopt_kernels.disk_cache import cached_on_disk

Compiled = Callable[..., Any]


def _compiler(*relaxed: str) -> Callable[[Callable[..., Any]], Compiled]:
    # `fastmath` is always stated, or a kernel would inherit it from whichever called it first.
    # No kernel is called from C, so compiling a wrapper for that would only delay the first call.
    fastmath = set(relaxed) or False
    jit = numba.njit(nogil=True, error_model="numpy", fastmath=fastmath, no_cfunc_wrapper=True)
    return functools.partial(cached_on_disk, jit)


kernel = _compiler()
"""Strict IEEE arithmetic, in the order written."""

summing_kernel = _compiler("reassoc", "contract")
"""May reorder and fuse, without which no sum vectorises. NaN and infinity keep their meaning."""


@kernel
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """The range that `part` takes when `total` items are dealt evenly to `parts`."""
    return total * part // parts, total * (part + 1) // parts
