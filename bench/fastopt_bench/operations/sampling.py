"""The sampling loop: its own cost, and what workers gain."""

import statistics
import time
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

import fastopt
from fastopt_bench.data import normal
from fastopt_bench.registry import Case, Contest, Report, Rival, Size, Trial, operation
from fastopt_bench.targets import AtMost, Speedup

_SAMPLES = 16
_ONE_WORKER, _HOLDING = "fastopt 1 worker", "fastopt holding data"


@operation(
    Case(Speedup(0.9, over="numpy"), n=Size(6, tiny=6), steps=Size(500, tiny=3, power=0)),
    # Here the time goes on random numbers, in both loops.
    Case(Speedup(1, over="numpy"), n=Size(10_000), steps=Size(20, tiny=3, power=0)),
)
def stochastic_adam(n: int, steps: int) -> Contest:
    """Serial steps of 16 samples of a trivial gradient, against a plain loop on one stream."""
    start = normal(n, "float64", seed=0)

    def grad(x: Any, rng: np.random.Generator) -> Any:
        return x + rng.standard_normal(n)

    def batched_grad(x: Any, rng: np.random.Generator, k: int) -> Any:
        return x + rng.standard_normal((k, n))

    def ours(function: Callable[..., Any], batched: bool) -> Trial:
        return Trial(
            lambda: fastopt.stochastic_adam(
                function, start, steps, n_samples=_SAMPLES, seed=0, batched=batched, progress=False
            )
        )

    def numpy() -> list[tuple[Any, float, float]]:
        rng = np.random.default_rng(0)
        x, m, v, history = start, np.zeros(n), np.zeros(n), []
        for step in range(1, steps + 1):
            samples = np.array([grad(x, rng) for _ in range(_SAMPLES)])
            mean = samples.mean(axis=0)
            m, v = 0.9 * m + 0.1 * mean, 0.999 * v + 0.001 * mean * mean
            x = x - 1e-3 / (1 - 0.9**step) * m / (np.sqrt(v / (1 - 0.999**step)) + 1e-8)
            norms = np.linalg.norm(samples, axis=1)
            history.append((x, samples.var(axis=0, ddof=1).mean(), norms.var(ddof=1)))
        return history

    return Contest(
        lambda: ours(grad, batched=False),
        rivals=[
            Rival("numpy", lambda: Trial(numpy)),
            Rival("fastopt batched", lambda: ours(batched_grad, batched=True)),
        ],
    )


@operation(
    Case(
        Speedup(1.8, over=_ONE_WORKER),
        AtMost("seconds", 1.05, times="fastopt", of=_HOLDING),
        microseconds=Size(5_000, tiny=10, power=0),
        held_bytes=Size(100_000_000, power=0),
        steps=Size(25, tiny=3, power=0),
        once=True,
    )
)
def sampling_workers(microseconds: int, held_bytes: int, steps: int) -> Contest:
    """The median step of 16 samples of a busy gradient on 2 workers, start-up aside."""

    def contender(workers: int, held: int) -> Trial:
        data = normal(max(1, held // 8), "float64", seed=0)

        def grad(x: Any, rng: np.random.Generator) -> Any:
            # Processor time, so that workers which share a core gain nothing.
            until = time.thread_time() + microseconds / 1e6
            while time.thread_time() < until:
                pass
            return x + rng.standard_normal(6) + data[rng.integers(data.size)]

        def run() -> Report:
            times = [time.perf_counter()]
            fastopt.stochastic_adam(
                grad,
                np.zeros(6),
                steps,
                n_samples=_SAMPLES,
                seed=0,
                workers=workers,
                progress=False,
                callback=lambda state: times.append(time.perf_counter()),
            )
            first, *others = (end - start for start, end in pairwise(times))
            return Report(statistics.median(others), {"first_step_seconds": first})

        return Trial(run)

    return Contest(
        lambda: contender(2, 0),
        rivals=[
            Rival(_ONE_WORKER, lambda: contender(1, 0)),
            Rival(_HOLDING, lambda: contender(2, held_bytes)),
        ],
        needs=["pathos"],
    )
