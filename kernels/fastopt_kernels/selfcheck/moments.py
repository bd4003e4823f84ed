"""Cases for the running moments of k samples of n components."""

from fastopt_kernels.interface.moments import Accumulation
from fastopt_kernels.selfcheck import Inputs, case


@case(moves="2kn + 16n")
def accumulate_moments(kernels: Accumulation, make: Inputs) -> object:
    n, edges = 300, (0, 7, 300)
    table, changes = make.xp.empty((5, n), "float64"), make.xp.zeros(n, "float32")
    target = make.array(make.rng.standard_normal(n), "float64")
    return [
        kernels.accumulate(make.normal(2, n), 0, 0, table, changes, target, edges),
        kernels.accumulate(make.normal(2, n), 1, 2, table, changes, target, edges),
        table,
        changes,
    ]
