import tracemalloc

from tests.support.cluster import close_shared_client


def peak_bytes(function):
    """The most that a call allocates at once, as the least of three calls.

    tracemalloc also counts what the interpreter's own tables happen to grow by, which does not
    recur in each call. It counts other threads too, and an idle Dask scheduler's takes 256 kB for
    every heartbeat, so the shared cluster is closed first.
    """
    close_shared_client()
    peaks = []
    for _ in range(3):
        tracemalloc.start()
        try:
            function()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)
