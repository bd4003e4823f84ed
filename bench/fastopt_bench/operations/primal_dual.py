"""Overlapping group lasso, on the synthetic data of Chen, Lin, Kim, Carbonell and Xing (2012)."""

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal
from unittest import mock

import numpy as np

from fastopt import primal_dual
from fastopt_bench.data import copy_to, normal
from fastopt_bench.operations._gaps import GAP, WITHIN_GAP, judged
from fastopt_bench.registry import Case, Contest, Report, Rival, Size, Trial, operation
from fastopt_bench.targets import AtMost, Speedup

_GROUP, _SHARED = 100, 10
_MOST_STEPS = 2_000

Watcher = Callable[[Any], None]
Solver = Callable[[int, Watcher | None], Any]
"""Does its set-up and takes so many steps, showing each x to the watcher. It returns the last."""


class _Data:
    """Groups of 100 consecutive variables, of which neighbours share 10."""

    def __init__(self, n: int, groups: int, lam: float, dtype: str = "float64") -> None:
        self.members = np.arange(groups)[:, None] * (_GROUP - _SHARED) + np.arange(_GROUP)
        self.p = int(self.members.max()) + 1
        self.lam, self.radius = lam, lam * math.sqrt(_GROUP)
        j = np.arange(self.p)
        truth = -((-1.0) ** j) * np.exp(-j / 100)
        self.A = normal((n, self.p), dtype, seed=0)
        self.b = self.A @ truth.astype(dtype) + normal(n, dtype, seed=1)

    def solve(self, **keywords: Any) -> Any:
        penalty = primal_dual.GroupLasso(self.lam, self.members)
        return primal_dual.solve(self.A, self.b, penalty, progress=False, **keywords)

    def proved(self, workers: Any = None) -> Report:
        """Make the default call, and report the gap that it proves."""
        result = self.solve(workers=workers)
        return Report(figures={"steps": result.nit, "gap_bound": result.error})

    def objective(self, x: Any) -> float:
        residual = self.A @ x - self.b
        penalty = self.radius * np.linalg.norm(x[self.members], axis=1).sum()
        return float(0.5 * residual @ residual + penalty)

    def rough_norm(self) -> float:
        """‖A‖ for a rival, from a few power steps and a margin.

        SciPy's `svds` would handicap it: SciPy has a BLAS of its own, whose idle threads would
        then spin against NumPy's for the whole solve.
        """
        vector = normal(self.p, "float64", seed=2)
        for _ in range(10):
            vector = (self.A @ (vector / np.linalg.norm(vector))) @ self.A
        return 1.05 * math.sqrt(np.linalg.norm(vector))


def _copt(data: _Data) -> Solver:
    """Adaptive three-operator splitting, over the odd and the even groups, which are disjoint."""
    import copt

    def loss(x: Any, return_gradient: bool = True) -> Any:
        residual = data.A @ x - data.b
        value = 0.5 * residual @ residual
        return (value, residual @ data.A) if return_gradient else value

    def prox_of(members: Any) -> Callable[[Any, float], Any]:
        # Vectorised, which copt's own GroupL1 is not.
        def prox(x: Any, step: float) -> Any:
            blocks, shrunk = x[members], x.copy()
            threshold = step * data.radius
            norms = np.maximum(np.linalg.norm(blocks, axis=1, keepdims=True), threshold)
            shrunk[members] = blocks * (1 - threshold / norms)
            return shrunk

        return prox

    def solve(steps: int, watch: Watcher | None) -> Any:
        return copt.minimize_three_split(
            loss,
            np.zeros(data.p),
            prox_of(data.members[::2]),
            prox_of(data.members[1::2]),
            tol=0,
            max_iter=steps,
            h_Lipschitz=0,  # Lets the step grow, which was the fastest setting.
            callback=None if watch is None else lambda state: watch(state["x"]),
        ).x

    return solve


def _pyproximal(data: _Data) -> Solver:
    """Chambolle-Pock on K = [A; cD], with c and the ratio of its steps tuned for these data."""
    # PyLops would import CuPy's linear algebra, which fails where there is no cuBLAS.
    os.environ.setdefault("CUPY_PYLOPS", "0")
    import pylops
    import pyproximal
    from pyproximal.optimization.primaldual import PrimalDual
    from scipy.sparse import csr_array

    n, m = len(data.b), data.members.size
    share, ratio = 0.7, 12.0  # The best of a grid search.

    def solve(steps: int, watch: Watcher | None) -> Any:
        norm = data.rough_norm()
        c = share * norm / math.sqrt(2)
        D = csr_array((np.full(m, c), data.members.T.ravel(), np.arange(m + 1)), (m, data.p))
        K = pylops.VStack([pylops.MatrixMult(data.A), pylops.MatrixMult(D)])
        terms = [pyproximal.L2(b=data.b), pyproximal.L21(ndim=_GROUP, sigma=data.radius / c)]
        step = 1 / (norm * math.hypot(1, share))
        return PrimalDual(
            pyproximal.Box(),
            pyproximal.VStack(terms, nn=[n, m]),
            K,
            np.zeros(data.p),
            tau=step / ratio,
            mu=step * ratio,
            niter=steps,
            callback=watch,
        )

    return solve


class _ReachedError(Exception):
    pass


def _steps_to_gap(solve: Solver, gap: Callable[[Any], float]) -> int:
    steps = 0

    def watch(x: Any) -> None:
        nonlocal steps
        steps += 1
        if gap(x) <= GAP:
            raise _ReachedError

    with contextlib.suppress(_ReachedError):
        solve(_MOST_STEPS, watch)
    return steps


@operation(
    Case(
        Speedup(3, over=["pyproximal", "copt"]),
        WITHIN_GAP,
        n=Size(1_000, tiny=200, power=2),
        groups=Size(22, tiny=2, power=2),
    )
)
def group_lasso_solve(n: int, groups: int) -> Contest:
    """Set-up and steps to a relative gap of 1e-6, for overlapping groups with λ = 10.

    fastopt's is the default call, which goes on until it has proved the gap. Each rival is told how
    many steps it needs, which an untimed run finds.
    """
    data = _Data(n, groups, lam=10.0)
    optimum = data.solve(tol=1e-10).fun

    def gap(x: Any) -> float:
        return float(data.objective(x) / optimum - 1)

    def told(make: Callable[[_Data], Solver]) -> Trial:
        solve = make(data)
        steps = _steps_to_gap(solve, gap)
        return judged(lambda: solve(steps, None), gap, steps=steps)

    return Contest(
        lambda: judged(lambda: data.solve().x, gap, steps=data.solve().nit),
        rivals=[
            Rival("pyproximal", lambda: told(_pyproximal), needs=["pyproximal"]),
            Rival("copt", lambda: told(_copt), needs=["copt"]),
        ],
    )


_PAPER: dict[str, Any] = {
    "n": Size(5_000, tiny=60, power=2),
    "groups": Size(100, tiny=2, power=2),
}
_STEPS = Size(20, tiny=1, power=0)
_NEAR_ITS_PRODUCTS = AtMost("seconds", 1.2, times="products")


@operation(
    Case(_NEAR_ITS_PRODUCTS, **_PAPER, steps=_STEPS, dtype="float64"),
    Case(_NEAR_ITS_PRODUCTS, **_PAPER, steps=_STEPS, dtype="float32", long=True),
    Case(**_PAPER, steps=_STEPS, dtype="float64", device="cuda"),
    Case(**_PAPER, steps=_STEPS, dtype="float32", device="cuda"),
)
def group_lasso_iteration(
    n: int, groups: int, steps: int, dtype: Literal["float32", "float64"], device: str = "cpu"
) -> Contest:
    """One step of "nested", with its share of the checks, at the paper's 5000 × 9010 and λ = 1."""
    data = _Data(n, groups, lam=1.0, dtype=dtype)
    if device != "cpu":
        data.A, data.b = copy_to(device, data.A), copy_to(device, data.b)

    def stepping(method: str) -> Callable[[], Trial]:
        def run() -> Report:
            # Both ends are checks, at which a card has finished its work.
            clock: dict[int, float] = {}
            data.solve(
                method=method,
                tol=0.0,
                maxiter=interval + steps,
                check_every=interval,
                callback=lambda state: clock.setdefault(state.step, time.perf_counter()),
            )
            return Report((clock[interval + steps] - clock[interval]) / steps)

        interval = min(10, steps)
        return lambda: Trial(run)

    def products() -> Trial:
        x = copy_to(device, normal(data.p, dtype, seed=2))
        return Trial(lambda: (data.A @ x) @ data.A)

    return Contest(
        stepping("nested"),
        rivals=[Rival("fastopt restarted", stepping("restarted")), Rival("products", products)],
        generic=device != "cpu",
    )


@operation(Case(AtMost("gap_bound", GAP), **_PAPER, once=True, long=True))
def group_lasso_paper(n: int, groups: int) -> Contest:
    """The default call, set-up included, at the paper's size of 5000 × 9010, with λ = 1."""
    data = _Data(n, groups, lam=1.0)
    return Contest(lambda: Trial(data.proved))


@operation(
    Case(
        AtMost("gap_bound", GAP),
        n=Size(2_000, tiny=60, power=2),
        groups=Size(50, tiny=2, power=2),
        once=True,
        long=True,
    )
)
def partitioned_solve(n: int, groups: int) -> Contest:
    """The default call on two Dask workers, sending A included, for overlapping groups."""
    data = _Data(n, groups, lam=10.0)

    def trial(workers: Any) -> Trial:
        data.proved(workers)  # Every process loads its kernels.
        return Trial(lambda: data.proved(workers))

    def on_two_workers() -> Trial:
        from distributed import Client, LocalCluster

        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(os.environ))  # Dask sets thread counts there.
            cluster = LocalCluster(
                n_workers=2,
                threads_per_worker=1,
                host="127.0.0.1",
                protocol="tcp",
                dashboard_address="127.0.0.1:0",
                scheduler_kwargs={"dashboard": False},
            )
            stack.enter_context(cluster)
            client = stack.enter_context(
                Client(cluster, direct_to_workers=True, set_as_default=False)
            )
            return replace(trial(client), close=stack.pop_all().close)

    return Contest(
        on_two_workers,
        rivals=[Rival("fastopt one process", lambda: trial(None))],
        needs=["distributed"],
    )
