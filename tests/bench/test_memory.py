import mmap
import sys
import tracemalloc

import numpy as np
import pytest

from fastopt_bench import memory


def test_a_small_temporary_is_seen():
    with memory.watch("cpu") as peak:
        np.ones(10_000)
    assert peak.extra_bytes >= 80_000
    assert not tracemalloc.is_tracing()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can restart its peak counter")
@pytest.mark.parametrize("may_slow_down", [True, False])
def test_memory_that_python_cannot_trace_is_seen_and_then_forgotten(may_slow_down):
    size = 16 << 20
    with memory.watch("cpu", may_slow_down=may_slow_down) as peak, mmap.mmap(-1, size) as pages:
        pages[:: mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)
    with memory.watch("cpu", may_slow_down=may_slow_down) as later:
        pass
    assert peak.extra_bytes == pytest.approx(size, rel=0.25)
    assert later.extra_bytes < size / 4
