from contextlib import contextmanager

import numba


@contextmanager
def numba_threads(count):
    """Give the CPU kernels that this thread calls so many threads, until the block ends."""
    usual = numba.get_num_threads()
    numba.set_num_threads(count)
    try:
        yield
    finally:
        numba.set_num_threads(usual)
