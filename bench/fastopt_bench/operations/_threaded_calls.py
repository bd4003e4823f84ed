"""Public calls that between them run every threaded kernel, each on about n elements."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastopt
from fastopt import primal_dual
from fastopt_bench.data import normal

Action = Callable[[], object]

_PAIRS = 10


def _adam_step(n: int) -> Action:
    x, grad, m, v = np.abs(normal((4, n), "float32", seed=0))
    return lambda: fastopt.adam_step(x, grad, m, v, step=9)


def _yellowfin(n: int) -> Action:
    params, grads = (np.array_split(normal(n, "float32", seed=seed), 4) for seed in (0, 1))
    optimizer = fastopt.YellowFin(params, lr_factor=0.0)
    return lambda: optimizer.step(grads)


def _clipping(n: int) -> Action:
    grad, limits = normal(n, "float32", seed=0), (0.9999**i for i in itertools.count())
    return lambda: fastopt.clip_by_global_norm(grad, next(limits))


def _gradient_stats(n: int) -> Action:
    samples = normal((4, n // 4), "float64", seed=0)
    return lambda: fastopt.gradient_stats(samples)


def _pairs(n: int) -> tuple[Any, Any]:
    S = normal((_PAIRS, n), "float64", seed=0)
    return S, S * np.linspace(0.5, 2, n)


def _bfgs_update(n: int) -> Action:
    H, (S, Y) = np.eye(math.isqrt(n)), _pairs(math.isqrt(n))
    return lambda: fastopt.bfgs_update(H, S[0], Y[0])


def _updating(H: Any, size: int) -> Action:
    S, Y = _pairs(size)
    pairs = itertools.cycle(zip(S, Y, strict=True))
    for _ in range(_PAIRS):
        H.update(*next(pairs))
    return lambda: (H.update(*next(pairs)), H @ S[0])


def _bfgs(n: int) -> Action:
    size = math.isqrt(2 * n)  # It stores a triangle.
    return _updating(fastopt.BFGS(size), size)


def _lbfgs(n: int) -> Action:
    size = n // (2 * _PAIRS)
    return _updating(fastopt.LBFGS(size, memory=_PAIRS), size)


def _lbfgs_hv(n: int) -> Action:
    S, Y = _pairs(n // (2 * _PAIRS))
    return lambda: fastopt.lbfgs_hv(S, Y, S[0])


def _damping(n: int) -> Action:
    s, y = normal((2, n // 2), "float64", seed=0)
    return lambda: fastopt.modified_damping(s, y, mu=0.5)


def _minimize(n: int, **options: Any) -> Action:
    curvatures, x0 = np.geomspace(1e-3, 10, n), normal(n, "float64", seed=0)

    def quadratic(x: Any) -> tuple[float, Any]:
        gradient = curvatures * x
        return np.einsum("i,i", gradient, x) / 2, gradient

    return lambda: fastopt.minimize(quadratic, x0, jac=True, maxiter=2, memory=2, **options)


def _kbfgs(n: int) -> Action:
    width = math.isqrt(n)
    layer = normal((width, width), "float32", seed=0), np.zeros(width, "float32")
    optimizer = fastopt.KBFGS([layer], lr=1e-3)
    passes = itertools.cycle(
        [(0.0, [list(normal((3, width, width), "float32", seed=seed))]) for seed in (1, 2, 3)]
    )
    return lambda: optimizer.step(passes.__next__)


def _solving(A: Any) -> Action:
    b = normal(A.shape[0], "float64", seed=1)
    penalty = primal_dual.GroupLasso(1.0, np.arange(A.shape[1]).reshape(-1, 2))
    return lambda: primal_dual.solve(A, b, penalty, method="restarted", maxiter=5, progress=False)


def _dense_solve(n: int) -> Action:
    return _solving(normal((math.isqrt(n), math.isqrt(n) // 2 * 2), "float64", seed=0))


def _default_solve(n: int) -> Action:
    """A whole solve, at a strength that keeps about one variable in a hundred."""
    rows = math.isqrt(n // 10)
    A, b = normal((rows, 10 * rows), "float64", seed=0), normal(rows, "float64", seed=1)
    penalty = primal_dual.L1(float(np.quantile(abs(b @ A), 0.99)))
    return lambda: primal_dual.solve(A, b, penalty, progress=False)


def _sparse_solve(n: int) -> Action:
    from scipy.sparse import random_array

    return _solving(random_array((n // 20, n // 4 * 2), density=40 / n, format="csr", rng=0))


CALLS: dict[str, tuple[Callable[[int], Action], int]] = {
    "adam_step": (_adam_step, 300_000),
    "YellowFin": (_yellowfin, 300_000),
    "clip_by_global_norm": (_clipping, 300_000),
    "gradient_stats": (_gradient_stats, 60_000),
    "bfgs_update": (_bfgs_update, 250_000),
    "BFGS": (_bfgs, 120_000),
    "LBFGS": (_lbfgs, 250_000),
    "lbfgs_hv": (_lbfgs_hv, 400_000),
    "modified_damping": (_damping, 150_000),
    "minimize": (_minimize, 70_000),
    "bounded_minimize": (partial(_minimize, bounds=fastopt.Bounds(-1, 1)), 70_000),
    "KBFGS": (_kbfgs, 300_000),
    "default_solve": (_default_solve, 300_000),
    "dense_solve": (_dense_solve, 300_000),
    "sparse_solve": (_sparse_solve, 40_000),
}
"""Each one's set-up, and a size a little above that at which it starts to use threads."""
