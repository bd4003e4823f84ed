"""Whole L-BFGS runs beside `torch.optim.LBFGS`: with a float32 history, and on a network."""

from typing import Any, Literal

import numpy as np

import fastopt
from fastopt_bench.data import normal
from fastopt_bench.operations.minimize import torch_lbfgs
from fastopt_bench.registry import Case, Contest, Report, Rival, Size, Trial, operation
from fastopt_bench.targets import AtMost, Speedup

_WIDE = "fastopt float64 history"
_MEMORY = 10
_GTOL = 1e-5


@operation(
    Case(
        Speedup(2, over="torch"),
        AtMost("evaluations", 1.05, times=_WIDE),
        n=Size(1_000_000),
        once=True,
        long=True,
    )
)
def float32_history_minimize(n: int) -> Contest:
    """A whole float64 run to max|g| <= 1e-5, on a quadratic with a condition number of 100."""
    curvatures, x0 = np.geomspace(0.1, 10, n), normal(n, "float64", seed=0)

    def fun(x: Any) -> tuple[float, Any]:
        gradient = curvatures * x
        return float(np.einsum("i,i", gradient, x)) / 2, gradient

    def report(evaluations: int, x: Any) -> Report:
        if not abs(curvatures * x).max() <= _GTOL:
            raise RuntimeError("the run did not converge, so its time would mean nothing")
        return Report(figures={"evaluations": evaluations})

    def ours(history_dtype: str | None = "float32") -> Trial:
        options: dict[str, Any] = {"jac": True, "gtol": _GTOL, "history_dtype": history_dtype}
        fastopt.minimize(fun, x0, maxiter=2, **options)  # Or compilation would be timed.

        def run() -> Report:
            result = fastopt.minimize(fun, x0, memory=_MEMORY, **options)
            return report(result.nfev, result.x)

        return Trial(run)

    def pytorch() -> Trial:
        import torch

        x = torch.tensor(x0)
        torch_lbfgs(fun, x.clone(), 2)  # Or its imports would be timed.

        def run() -> Report:
            return report(torch_lbfgs(fun, x, 1000, _GTOL)["func_evals"], x.numpy())

        return Trial(run, reset=lambda: x.copy_(torch.from_numpy(x0)))

    return Contest(ours, [Rival(_WIDE, lambda: ours(None)), Rival("torch", pytorch, ["torch"])])


@operation(
    Case(
        Speedup(1, over="torch"),
        Speedup(1, over="torch", of="fastopt bounded"),
        digits=Size(4, tiny=0, power=0),
        seeds=Size(5, tiny=1, power=0),
        once=True,
        long=True,
    )
)
def physics_informed(
    digits: int, seeds: int, dtype: Literal["float32", "float64"] = "float64"
) -> Contest:
    """Training examples/physics_informed.py to a loss of 10^-digits, from each of a few seeds.

    The evaluations that one seed needs vary by a third with the rounding, so they are summed.
    """

    def prepare(name: str, bounded: bool = False) -> Trial:
        import torch

        from examples import physics_informed as example

        def train(seed: int, steps: int) -> tuple[float, int]:
            rod = example.Rod(seed, dtype=getattr(torch, dtype))
            optimizer = example.make_optimizer(rod, name, bounded=bounded)
            return example.train(rod, optimizer, 10.0**-digits, steps)

        def run() -> Report:
            losses, evaluations = zip(*(train(seed, 500) for seed in range(seeds)), strict=True)
            if not max(losses) < 10.0**-digits:
                raise RuntimeError("the loss was not reached, so the time would mean nothing")
            return Report(figures={"evaluations": sum(evaluations)})

        train(0, 1)  # Or compilation would be timed.
        return Trial(run)

    return Contest(
        lambda: prepare("fastopt"),
        rivals=[
            Rival("fastopt bounded", lambda: prepare("fastopt", bounded=True)),
            Rival("torch", lambda: prepare("torch")),
        ],
        needs=["torch", "examples"],
    )
