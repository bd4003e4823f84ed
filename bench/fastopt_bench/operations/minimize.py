"""`minimize`: its time outside the objective, and how many evaluations it needs."""

import time
from collections.abc import Callable
from itertools import islice, pairwise
from typing import Any, Literal

import numpy as np

import fastopt
from fastopt_bench.bounded_problems import BoundedProblem, bounded_problems
from fastopt_bench.data import copy_to, normal
from fastopt_bench.limits import byte_limit
from fastopt_bench.problems import MORE_GARBOW_HILLSTROM, Problem, logistic_regression
from fastopt_bench.registry import Case, Contest, Report, Rival, Size, Sweep, Trial, operation
from fastopt_bench.targets import AtMost, Speedup

_MEMORY = 10
_GTOL = 1e-5
_ITERATIONS = Size(25, tiny=2, power=0)
_FASTER = (Speedup(4, over="scipy"), Speedup(2, over="torch"))


class _TimedQuadratic:
    """An objective that is too ill-conditioned to finish early, and that times itself."""

    def __init__(self, curvatures: Any, *, blas: bool) -> None:
        self._curvatures = curvatures
        self._blas = blas
        self._calls: list[tuple[float, float]] = []

    def __call__(self, x: Any) -> tuple[float, Any]:
        begun = time.perf_counter()
        gradient = self._curvatures * x
        value = float(gradient @ x if self._blas else np.einsum("i,i", gradient, x)) / 2
        self._calls.append((begun, time.perf_counter()))
        return value, gradient

    def trial(self, solve: Callable[[int], int], iterations: int, *, whole: bool = False) -> Trial:
        """Time the iterations that follow the filling of the history, and perhaps the whole call.

        `solve(maxiter)` returns the number of iterations that it made. A shorter run first tells
        at which evaluation the clock is to start.
        """
        filling = solve(_MEMORY + 1)
        first = len(self._calls) - 1

        def run() -> Report:
            self._calls.clear()
            started = time.perf_counter()
            timed = solve(filling + iterations) - filling
            figures = {"whole_call_seconds": time.perf_counter() - started} if whole else {}
            gaps = (begun - ended for (_, ended), (begun, _) in pairwise(self._calls[first:]))
            return Report(seconds=sum(gaps) / timed, figures=figures)

        return Trial(run)


@operation(
    Case(Speedup(1.3, over="scipy"), n=Size(10), iterations=_ITERATIONS),
    Case(n=Size(100), iterations=_ITERATIONS),
    Case(n=Size(100_000), iterations=_ITERATIONS),
    Case(*_FASTER, n=Size(1_000_000), iterations=_ITERATIONS),
    Case(*_FASTER, n=Size(1_000_000), iterations=_ITERATIONS, blas=True, long=True),
    Case(n=Size(10_000_000), iterations=_ITERATIONS, blas=True, device="cuda"),
)
def minimize_iteration(n: int, iterations: int, blas: bool = False, device: str = "cpu") -> Contest:
    """Time an L-BFGS iteration outside the objective: float64, with a full history of 10 pairs.

    With `blas` the objective calls BLAS, whose idle threads then spin against the solver's.
    The limit only reads the history twice, as every contender must.
    """
    return _iterating(n, iterations, device, blas=blas)


_FASTER_IN_A_BOX = (Speedup(4, over="scipy"), AtMost("whole_call_seconds", 0.25, times="scipy"))


@operation(
    Case(n=Size(1000), iterations=_ITERATIONS),
    Case(*_FASTER_IN_A_BOX, n=Size(1_000_000), iterations=_ITERATIONS, long=True, once=True),
    Case(n=Size(10_000_000), iterations=_ITERATIONS, device="cuda"),
)
def minimize_bounded_iteration(n: int, iterations: int, device: str = "cpu") -> Contest:
    """Time an L-BFGS iteration with bounds outside the objective, and the whole call as well.

    It is in float64, with a full history of 10 pairs. Every variable has both bounds, and a random
    half have their minimum on one. The whole call includes the objective and 11 more iterations.
    """
    lower, upper = np.where(normal(n, "float64", seed=1) > 0, 1.0, -10.0), np.full(n, 10.0)
    return _iterating(n, iterations, device, blas=device == "cuda", box=(lower, upper))


def _iterating(n: int, iterations: int, device: str, *, blas: bool, box: Any = None) -> Contest:
    curvatures, x0 = np.geomspace(1e-3, 10, n), normal(n, "float64", seed=0)

    def ours() -> Trial:
        fun, start = _TimedQuadratic(copy_to(device, curvatures), blas=blas), copy_to(device, x0)
        options: dict[str, Any] = {"jac": True, "gtol": 0.0, "memory": _MEMORY}
        if box:
            options["bounds"] = fastopt.Bounds(*(copy_to(device, side) for side in box))

        def solve(maxiter: int) -> int:
            return int(fastopt.minimize(fun, start, maxiter=maxiter, **options).nit)

        return fun.trial(solve, iterations, whole=bool(box))

    def scipy() -> Trial:
        from scipy.optimize import Bounds, minimize

        fun, bounds = _TimedQuadratic(curvatures, blas=blas), box and Bounds(*box)

        def solve(maxiter: int) -> int:
            options = {"gtol": 0, "ftol": 0, "maxiter": maxiter, "maxcor": _MEMORY}
            found = minimize(fun, x0, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
            return int(found.nit)

        return fun.trial(solve, iterations, whole=bool(box))

    def pytorch() -> Trial:
        import torch

        weights = curvatures if device == "cpu" else torch.tensor(curvatures, device=device)
        fun = _TimedQuadratic(weights, blas=blas)

        def solve(maxiter: int) -> int:
            return int(torch_lbfgs(fun, torch.tensor(x0, device=device), maxiter)["n_iter"])

        return fun.trial(solve, iterations)

    rivals = [Rival("scipy", scipy)] if device == "cpu" else []
    rivals += [] if box else [Rival("torch", pytorch, needs=["torch"])]
    history = Sweep(n, reads=2 * _MEMORY)
    limit = byte_limit(history, history, dtype="float64", device=device)
    return Contest(ours, rivals, limit=limit)


def torch_lbfgs(fun: Callable[[Any], Any], x: Any, maxiter: int, gtol: float = 0) -> Any:
    """Minimise over a tensor with `torch.optim.LBFGS`, in place, and return that one's state."""
    import torch

    optimizer: Any = torch.optim.LBFGS(
        [x],
        max_iter=maxiter,
        max_eval=25 * maxiter,
        tolerance_grad=gtol,
        tolerance_change=0,
        history_size=_MEMORY,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Any:
        value, gradient = fun(x.numpy() if x.is_cpu else x)
        x.grad = torch.as_tensor(gradient)
        return value

    optimizer.step(closure)
    return optimizer.state[x]


_AS_FEW = (AtMost("evaluations", 1.15, times="scipy"), AtMost("unsolved", 0))


@operation(
    Case(*_AS_FEW, method="lbfgs", problems=Size(19, tiny=2, power=0), once=True),
    Case(AtMost("unsolved", 0), method="bfgs", problems=Size(19, tiny=2, power=0), once=True),
)
def minimize_evaluations(method: Literal["lbfgs", "bfgs"], problems: int) -> Contest:
    """Evaluations to reach max|g| <= 1e-5 on 16 Moré-Garbow-Hillstrom problems and 3 regressions.

    The regressions are logistic, on real data. SciPy runs L-BFGS-B with `ftol=0`, or BFGS.
    """

    def counted(solve: Callable[[Problem], Any]) -> Trial:
        regressions = map(logistic_regression, ("wine", "breast_cancer", "digits"))
        chosen = [*MORE_GARBOW_HILLSTROM, *regressions][:problems]

        def run() -> Report:
            results = [solve(problem) for problem in chosen]
            evaluations = sum(result.nfev for result in results)
            unsolved = sum(not abs(result.jac).max() <= _GTOL for result in results)
            return Report(figures={"evaluations": evaluations, "unsolved": unsolved})

        return Trial(run)

    def ours(problem: Problem) -> Any:
        return fastopt.minimize(problem.fun, problem.x0, jac=True, method=method, gtol=_GTOL)

    def scipy(problem: Problem) -> Any:
        from scipy.optimize import minimize

        name, options = ("L-BFGS-B", {"ftol": 0}) if method == "lbfgs" else ("BFGS", {})
        return minimize(
            problem.fun, problem.x0, jac=True, method=name, options={"gtol": _GTOL, **options}
        )

    def compiled() -> Trial:
        trial = counted(ours)
        trial.run()  # Or the single timed call would be mostly compilation.
        return trial

    return Contest(compiled, [Rival("scipy", lambda: counted(scipy))], needs=["sklearn"])


@operation(
    Case(
        AtMost("evaluations", 1.1, times="scipy"),
        AtMost("unsolved", 0),
        problems=Size(34, tiny=2, power=0),
        once=True,
    )
)
def minimize_bounded_evaluations(problems: int) -> Contest:
    """Evaluations to reach max|clip(x - g) - x| <= 1e-5 on 34 problems with bounds.

    They are Moré-Garbow-Hillstrom problems in boxes, torsion, bearing and obstacle problems,
    non-negative least squares and fits to real data. SciPy runs L-BFGS-B with `ftol=0`.
    """

    def counted(minimize: Callable[..., Any], **options: Any) -> Trial:
        from scipy.optimize import Bounds

        chosen = list(islice(bounded_problems(), problems))

        def solve(problem: BoundedProblem) -> tuple[int, bool]:
            box = Bounds(problem.lower, problem.upper)
            result = minimize(problem.fun, problem.x0, jac=True, bounds=box, **options)
            return result.nfev, not problem.projected_gradient_size(result.x) <= _GTOL

        def run() -> Report:
            evaluations, unsolved = map(sum, zip(*map(solve, chosen), strict=True))
            return Report(figures={"evaluations": evaluations, "unsolved": unsolved})

        solve(chosen[0])  # Or the single timed call would be mostly compilation.
        return Trial(run)

    def scipy() -> Trial:
        from scipy.optimize import minimize

        return counted(minimize, method="L-BFGS-B", options={"gtol": _GTOL, "ftol": 0})

    def ours() -> Trial:
        return counted(fastopt.minimize, gtol=_GTOL)

    return Contest(ours, [Rival("scipy", scipy)], needs=["sklearn"])
