import tracemalloc


def peak_bytes(function):
    """The most that a call allocates at once, as the least of three calls.

    tracemalloc also counts what other threads allocate meanwhile, and what the interpreter's own
    tables happen to grow by. Neither recurs in each call, as the function's own needs do.
    """
    peaks = []
    for _ in range(3):
        tracemalloc.start()
        try:
            function()
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    return min(peaks)
