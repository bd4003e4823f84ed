"""The most memory that a call holds beyond what was in use before it, its result included."""

import ctypes
import re
import sys
import tracemalloc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fastopt_kernels.arrays import device_module

# The kernel counts resident pages in batches, so a smaller change may be no allocation at all.
_RESIDENT_NOISE = 1 << 20


@dataclass
class Peak:
    """Filled in when the watched block ends. It stays None if nothing could be measured."""

    extra_bytes: int | None = None

    def at_least(self, extra_bytes: int) -> None:
        self.extra_bytes = max(self.extra_bytes or 0, extra_bytes)


@contextmanager
def watch(device: str, *, may_slow_down: bool = True) -> Iterator[Peak]:
    """Measure the block's peak on this device.

    On the host that is the larger of two views. Tracing sees every byte of Python, NumPy and Numba,
    but slows them. The resident set, on Linux, also sees PyTorch, XLA and BLAS, though coarsely.
    Neither sees worker processes.
    """
    peak = Peak()
    with ExitStack() as watching:
        watching.enter_context(_resident_set(peak) if device == "cpu" else _pools(peak))
        if device == "cpu" and may_slow_down:
            watching.enter_context(_traced(peak))
        yield peak


@contextmanager
def _traced(peak: Peak) -> Iterator[None]:
    was_tracing = tracemalloc.is_tracing()
    tracemalloc.start()
    tracemalloc.reset_peak()
    before, _ = tracemalloc.get_traced_memory()
    try:
        yield
        peak.at_least(tracemalloc.get_traced_memory()[1] - before)
    finally:
        if not was_tracing:
            tracemalloc.stop()


@contextmanager
def _resident_set(peak: Peak) -> Iterator[None]:
    before = _restart_high_water_mark()
    yield
    if before is not None:
        growth = _status_bytes("VmHWM") - before
        peak.at_least(growth if growth > _RESIDENT_NOISE else 0)


def _restart_high_water_mark() -> int | None:
    """The resident bytes now, or None where Linux's peak counter cannot be reset."""
    try:
        # Freed memory that is still resident would be reused without showing.
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return _status_bytes("VmRSS")
    except (AttributeError, OSError, TypeError):
        return None


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024


@contextmanager
def _pools(peak: Peak) -> Iterator[None]:
    """CuPy's pool, once emptied, grows to the peak. PyTorch keeps its own count."""
    pool = device_module().get_default_memory_pool()
    pool.free_all_blocks()
    before = pool.total_bytes()
    torch = sys.modules.get("torch")
    counter = torch.cuda if torch is not None and torch.cuda.is_initialized() else None
    if counter is not None:
        counter.reset_peak_memory_stats()
        before += counter.memory_allocated()
    yield
    after = pool.total_bytes() + (counter.max_memory_allocated() if counter is not None else 0)
    peak.at_least(after - before)
