"""The public entry point."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastopt import _checks
from fastopt._intake import Call
from fastopt._progress import progress_bar
from fastopt._workers.actors import is_dask_array
from fastopt.primal_dual import intake, methods
from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.driver import RunOptions, Start, Termination, drive
from fastopt.primal_dual.losses import LOSSES, Loss
from fastopt.primal_dual.operators import SparseMatrix
from fastopt.primal_dual.partition.coordinator import check_client, solve_partitioned
from fastopt.primal_dual.penalties import Penalty, PenaltyStructure
from fastopt.primal_dual.problem import SaddleProblem
from fastopt.primal_dual.results import Monitor, Result, State

_NESTED_FROM = 50  # Elements of a dense A for each one of D.


def solve(
    A: Any,
    b: Any,
    penalty: Penalty,
    *,
    loss: str = "quadratic",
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
    """Minimise F(x) = f(Ax) + h(Dx), a loss summed over samples plus a structured penalty.

    There is no intercept and no factor 1/n. Step sizes follow from the data. The run has converged
    when a dual variable y shows that the relative gap is within `tol`:

        [h(Dx) − ⟨y, Dx⟩] + ‖Aᵀf′(Ax) + Dᵀy‖·‖x‖ ≤ tol·F(x)

    The methods are after Ko, Yu and Won (2019), "Easily Parallelizable and Distributable Class of
    Algorithms for Structured Sparsity, with Optimal Acceleration".

    Args:
        A: The (n, p) design: an array, a SciPy or CuPy sparse matrix, or, with `workers`, a Dask
            array. A float32 A stays float32, as do the results, but sums are taken in float64.
        b: The n targets. For the logistic loss they are -1 and 1, or 0 and 1.
        penalty: An `L1`, `GroupLasso`, `LatentGroupLasso` or `GraphFusedLasso`.
        loss: "quadratic" for ½‖Ax − b‖², or "logistic" for Σ log(1 + exp(−bᵢ(Ax)ᵢ)).
        method: "auto" is "nested" if A is dense and far larger than D, and otherwise "restarted".
            The paper's own are "fb", "fbf", "accelerated" and "stochastic".
        tol: The relative gap to reach.
        maxiter: The most steps to take. Running out of them is not a success.
        x0: Where to start, instead of 0.
        warm_start: An earlier result or state to start from, dual variable included. Its penalty
            may have had another strength.
        check_every: The number of steps between tests of the stopping rule.
        workers: A Dask `Client`, each of whose workers then keeps a block of A's columns.
        progress: Whether to show a bar. None shows it only on a terminal.
        callback: Called after each step with a state that has `step`, `x`, `dual`, `latent` and,
            at a check, `fun` and `error`. It may raise StopIteration.
        options: The method's own keywords. "fb": kappa, tau, sigma, relaxation, average.
            "fbf": alpha1, alpha2, tau, weight. "accelerated": preset, bounded, weight, q, r.
            "stochastic": preset, bounded, mask, keep, penalty_mask, penalty_keep, seed, q, r, s, t.

    Returns:
        A record of `x`, `dual`, `latent`, `fun`, `error`, `zero_blocks`, `nit`, `success`,
        `status`, `message`, `method` and `history`.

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
    if not isinstance(penalty, Penalty):
        raise TypeError(
            "penalty must be made by L1, GroupLasso, LatentGroupLasso or GraphFusedLasso; "
            f"got {penalty!r}"
        )
    loss_type = LOSSES[_checks.choice("loss", loss, LOSSES)]
    tol = _checks.number("tol", tol, at_least=0)
    maxiter = _checks.count("maxiter", maxiter, at_least=0)
    check_every = _checks.count("check_every", check_every)
    if callback is not None:
        callback = np.errstate(**np.geterr())(_checks.function("callback", callback))
    check_client(workers, A)

    # Overflow and NaN are reported by the status. The callback keeps the user's settings.
    with np.errstate(all="ignore"), Call(A=intake.array_beside(A), b=b) as call:
        A = intake.read_matrix(call, A)
        n, p = A.shape
        if not (n > 0 and p > 0):
            raise ValueError(f"A has shape {A.shape}; it must have a known, non-zero size")
        objective = loss_type(loss_type.targets(intake.read_vector(call, "b", b, n)))
        structure = penalty._structure(p)
        start = intake.read_start(call, structure, p, x0, warm_start)
        method, iteration = methods.configure(method, options, auto=_best_method(A, structure))
        plan = RunOptions(iteration, tol, maxiter, check_every, callback is not None)

        with progress_bar(progress, total=maxiter, label=method) as advance:
            monitor = Monitor(call, intake.working_dtype(A), callback, advance)
            task = A, objective, structure, plan, start, monitor
            if workers is None:
                termination = _solve_here(call, *task)
            else:
                termination = solve_partitioned(workers, *task, on_device=call.device is not None)
            return monitor.result(termination, method, tol)


def _best_method(A: Any, structure: PenaltyStructure) -> str:
    """The choice ignores devices and workers, so that they cannot change the result."""
    n, p = A.shape
    penalty_cost = p if structure.matrix is None else max(p, structure.matrix.nnz)
    sparse = intake.is_sparse(A._meta if is_dask_array(A) else A)
    return "nested" if not sparse and n * p >= _NESTED_FROM * penalty_cost else "restarted"


def _solve_here(
    call: Call,
    A: Any,
    loss: Loss,
    structure: PenaltyStructure,
    plan: RunOptions,
    start: Start,
    monitor: Monitor,
) -> Termination:
    context, columns = Context.of(call), Subset.whole(A.shape[1])
    coupling = None
    if structure.matrix is not None:
        coupling = SparseMatrix(context, structure.matrix, Subset.whole(structure.rows), columns)
    problem = SaddleProblem(intake.design_for(context, A, columns), loss, coupling, structure)
    return drive(problem, plan, start, monitor.report)
