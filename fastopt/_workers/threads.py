"""How a worker keeps to its share of the cores."""

from __future__ import annotations

import os

_THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "NUMBA_NUM_THREADS",
)


def limit_threads(most: int) -> None:
    """Cap this process's BLAS, OpenMP and Numba threads, whether they are loaded yet or not."""
    from threadpoolctl import ThreadpoolController

    for name in _THREAD_VARIABLES:
        given = os.environ.get(name, "")
        if given.isdigit() and int(given) > 0:
            most = min(most, int(given))
    os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(most)))
    ThreadpoolController().limit(limits=most)
