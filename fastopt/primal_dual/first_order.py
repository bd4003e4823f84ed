"""A solve by one of the first-order methods, in this process or over Dask."""

from collections.abc import Callable

import numpy as np

from fastopt._intake import Call
from fastopt.primal_dual import intake
from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.methods.driver import drive
from fastopt.primal_dual.methods.problem import SaddleProblem
from fastopt.primal_dual.methods.protocol import PrimalDualMethod
from fastopt.primal_dual.operators import SparseMatrix
from fastopt.primal_dual.partition.coordinator import solve_partitioned
from fastopt.primal_dual.runs import Iterate, RunOptions, Start, Termination


def solve_first_order(
    call: Call,
    inputs: intake.CheckedProblem,
    lam: float,
    method: PrimalDualMethod,
    plan: RunOptions,
    start: Start,
    report: Callable[[Iterate], bool],
) -> Termination:
    """An intercept is one more variable, with a block that has no weight. The user sees neither."""
    A, loss, structure, intercept, workers = inputs
    structure = structure.at(lam)
    if intercept:
        structure, start = structure.with_free_variable(), _padded(start)

    def shown(iterate: Iterate) -> Iterate:
        return _unpadded(iterate) if intercept else iterate

    task = method, plan, start, lambda iterate: report(shown(iterate))
    if workers is None:
        context, columns = Context.of(call), Subset.whole(A.shape[1] + intercept)
        design, coupling = intake.design_for(context, A, columns, intercept), None
        if structure.matrix is not None:
            coupling = SparseMatrix(
                context, structure.matrix, Subset.whole(structure.rows), columns
            )
        status, iterate, is_zero = drive(SaddleProblem(design, loss, coupling, structure), *task)
    else:
        on_device = call.device is not None
        status, iterate, is_zero = solve_partitioned(
            workers, A, loss, structure, *task, intercept=intercept, on_device=on_device
        )
    return Termination(status, shown(iterate), is_zero[:-1] if intercept else is_zero)


def _padded(start: Start) -> Start:
    unknown, dual, intercept = start
    return Start(
        None if unknown is None else np.append(unknown, intercept or 0.0),
        None if dual is None else np.append(dual, 0.0),
    )


def _unpadded(iterate: Iterate) -> Iterate:
    step, x, dual, latent, assessment, _ = iterate
    latent = None if latent is None else latent[:-1]
    return Iterate(step, x[:-1], dual[:-1], latent, assessment, float(x[-1]))
