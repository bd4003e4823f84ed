"""The public entry points."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._intake import Call
from fastopt._progress import progress_bar
from fastopt._workers.errors import WorkerLostError
from fastopt.primal_dual import intake, methods
from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.first_order import solve_first_order
from fastopt.primal_dual.newton.columns import Columns
from fastopt.primal_dual.newton.fitter import Fitter
from fastopt.primal_dual.partition.columns import remote_columns
from fastopt.primal_dual.penalties import Penalty, non_negative_numbers
from fastopt.primal_dual.results import Monitor, Result, State
from fastopt.primal_dual.runs import RunOptions


def solve(
    A: Any,
    b: Any,
    penalty: Penalty,
    *,
    loss: str = "quadratic",
    intercept: bool = False,
    method: str = "auto",
    tol: float = 1e-6,
    maxiter: int = 10_000,
    x0: Any = None,
    warm_start: Result | State | None = None,
    check_every: int = 10,
    workers: Any = None,
    progress: bool | None = None,
    callback: Callable[[State], object] | None = None,
    **options: Any,
) -> Result:
    """Minimise F(x) = f(Ax + c) + h(Dx), a loss summed over samples plus a structured penalty.

    There is no factor 1/n. A's columns may have any sizes and means. With the default method, a
    success means that a duality gap has proved F(x) − F* ≤ tol·F(x), and that x, whose zeros and
    fused values are exact, meets the optimality conditions to within `tol` of the penalty's pull.

    The first-order methods are after Ko, Yu and Won (2019), "Easily Parallelizable and
    Distributable Class of Algorithms for Structured Sparsity, with Optimal Acceleration". They
    estimate the gap, and leave tiny numbers for zeros.

    Args:
        A: The (n, p) design: an array, a SciPy or CuPy sparse matrix, or, with `workers`, a Dask
            array. A float32 A stays float32, as do the results, but sums are taken in float64.
        b: The n targets. For the logistic loss they are -1 and 1, or 0 and 1.
        penalty: An `L1`, `GroupLasso`, `LatentGroupLasso` or `GraphFusedLasso`.
        loss: "quadratic" for ½‖Ax − b‖², or "logistic" for Σ log(1 + exp(−bᵢ(Ax)ᵢ)).
        intercept: Whether to fit a constant c, which is never penalised.
        method: "auto" is "newton". The paper's are "fb", "fbf", "accelerated" and "stochastic",
            and "nested" and "restarted" are faster first-order schemes.
        tol: The relative gap to reach.
        maxiter: The most steps to take. Running out of them is not a success.
        x0: Where to start, instead of 0.
        warm_start: An earlier result or state to start from, dual variable included. Its penalty
            may have had another strength.
        check_every: The most steps between tests of the stopping rule.
        workers: A Dask `Client`, each of whose workers then keeps a block of A's columns.
        progress: Whether to show a bar. None shows it only on a terminal.
        callback: Called after each step with a state that has `step`, `x`, `intercept`, `dual`,
            `latent` and, at a check, `fun` and `error`. It may raise StopIteration.
        options: The method's own keywords. "fb": kappa, tau, sigma, relaxation, average.
            "fbf": alpha1, alpha2, tau, weight. "accelerated": preset, bounded, weight, q, r.
            "stochastic": preset, bounded, mask, keep, penalty_mask, penalty_keep, seed, q, r, s, t.

    Returns:
        A record of `x`, `intercept`, `lam`, `dual`, `latent`, `fun`, `error`, `zero_blocks`,
        `nit`, `success`, `status`, `message`, `method` and `history`.

    Raises:
        WorkerLostError: A Dask worker died. Its `partial` is the state at the last check.

    Example:
        >>> import numpy as np
        >>> from fastopt import primal_dual
        >>> A = np.random.default_rng(0).standard_normal((50, 6))
        >>> b = A @ [3, -2, 0, 0, 0, 0]
        >>> penalty = primal_dual.GroupLasso(5.0, [[0, 1], [2, 3], [4, 5]])
        >>> result = primal_dual.solve(A, b, penalty)
        >>> result.success, result.x[:2].round(1), result.zero_blocks
        (True, array([ 2.9, -1.9]), array([1, 2]))
    """
    plan = _plan(tol, maxiter, check_every, callback is not None)
    first_order = methods.configure(method, options)
    name = methods.DEFAULT if first_order is None else method
    if callback is not None:
        callback = np.errstate(**np.geterr())(_checks.function("callback", callback))

    # Overflow and NaN are reported by the status. The callback keeps the user's settings.
    with np.errstate(all="ignore"), Call(A=intake.array_beside(A), b=b) as call:
        inputs = intake.read_inputs(call, A, b, penalty, loss, intercept, workers)
        start = intake.read_start(call, inputs.structure, inputs.A.shape[1], x0, warm_start)
        lam, total = penalty.lam, None if first_order is None else plan.maxiter
        with progress_bar(progress, total=total, label=name) as advance:
            monitor = Monitor(call, intake.working_dtype(inputs.A), callback, advance)
            try:
                if first_order is None:
                    if not lam:  # Then every variable is unpenalised, and is treated as such.
                        inputs = inputs._replace(structure=inputs.structure.at(0.0))
                    with _fitter(call, inputs) as fitter:
                        end = fitter.solve(lam, plan, start, monitor.report)
                else:
                    end = solve_first_order(
                        call, inputs, lam, first_order, plan, start, monitor.report
                    )
            except WorkerLostError as error:
                error.partial = monitor.last_checked()
                if error.partial is not None:
                    step = error.partial.step
                    error.add_note(
                        f"Its .partial is the state at step {step}; pass it as warm_start."
                    )
                raise
            return monitor.result(end, name, plan.tol, lam)


def path(
    A: Any,
    b: Any,
    penalty: Penalty,
    *,
    lams: Iterable[float] | None = None,
    n_lams: int = 100,
    lam_ratio: float | None = None,
    loss: str = "quadratic",
    intercept: bool = False,
    tol: float = 1e-6,
    maxiter: int = 10_000,
    workers: Any = None,
    progress: bool | None = None,
) -> list[Result]:
    """`solve` at many strengths, with one set-up, and each solve starting from those before it.

    Args:
        A, b, loss, intercept, tol, workers, progress: As for `solve`.
        penalty: Gives the blocks and their weights. Its own strength is not used.
        lams: The strengths, in any order. By default they fall evenly, on a logarithmic scale,
            from the least that makes every penalised block zero.
        n_lams: How many strengths there are by default.
        lam_ratio: The last of those over the first: 0.001, or 0.01 if A has more columns than rows.
        maxiter: The most steps to take at each strength.

    Returns:
        A result for each strength, in the same order, with its `lam`.

    Raises:
        WorkerLostError: A Dask worker died. Its `partial` lists the results that were finished.

    Example:
        >>> import numpy as np
        >>> from fastopt import primal_dual
        >>> results = primal_dual.path(np.eye(3), [4, 3, 0.2], primal_dual.L1(1), n_lams=4)
        >>> [(round(r.lam, 3), r.zero_blocks.tolist()) for r in results]
        [(4.0, [0, 1, 2]), (0.4, [2]), (0.04, []), (0.004, [])]
    """
    plan = _plan(tol, maxiter, max(_checks.count("maxiter", maxiter, at_least=0), 1), False)
    strengths = None if lams is None else non_negative_numbers("lams", lams)
    n_lams = _checks.count("n_lams", n_lams)
    if lam_ratio is not None:
        lam_ratio = _checks.number("lam_ratio", lam_ratio, above=0, at_most=1)

    results: dict[int, Result] = {}
    with np.errstate(all="ignore"), Call(A=intake.array_beside(A), b=b) as call:
        inputs = intake.read_inputs(call, A, b, penalty, loss, intercept, workers)
        (n, p), dtype = inputs.A.shape, intake.working_dtype(inputs.A)
        total = n_lams if strengths is None else strengths.size
        try:
            with (
                progress_bar(progress, total=total, label="path") as advance,
                _fitter(call, inputs) as fitter,
            ):
                if strengths is None:
                    ratio = lam_ratio or (1e-2 if p > n else 1e-3)
                    strengths = fitter.strongest() * np.geomspace(1, ratio, n_lams)
                for k in np.argsort(-strengths, kind="stable").tolist():
                    lam, monitor = float(strengths[k]), Monitor(call, dtype, None, lambda _: None)
                    end = fitter.solve_next(lam, plan, monitor.report)
                    results[k] = monitor.result(end, methods.DEFAULT, plan.tol, lam)
                    advance(1)
        except WorkerLostError as error:
            error.partial = [results[k] for k in sorted(results)]
            raise
    return [results[k] for k in range(total)]


def _plan(tol: float, maxiter: int, check_every: int, report_every_step: bool) -> RunOptions:
    return RunOptions(
        _checks.number("tol", tol, at_least=0),
        _checks.count("maxiter", maxiter, at_least=0),
        _checks.count("check_every", check_every),
        report_every_step,
    )


@contextmanager
def _fitter(call: Call, inputs: intake.CheckedProblem) -> Iterator[Fitter]:
    A = inputs.A
    placed: AbstractContextManager[Columns]
    if inputs.workers is None:
        placed = nullcontext(intake.columns_for(Context.of(call), A, Subset.whole(A.shape[1])))
    else:
        placed = remote_columns(inputs.workers, A, on_device=call.device is not None)
    with placed as columns:
        dtype = intake.working_dtype(A)
        yield Fitter(columns, inputs.loss, inputs.structure, inputs.intercept, dtype)
