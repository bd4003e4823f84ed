"""Regression and classification with structured sparsity: minimise f(Ax) + h(Dx)."""

from fastopt._workers.errors import WorkerLostError
from fastopt.primal_dual.penalties import L1, GraphFusedLasso, GroupLasso, LatentGroupLasso
from fastopt.primal_dual.solver import path, solve

__all__ = [
    "L1",
    "GraphFusedLasso",
    "GroupLasso",
    "LatentGroupLasso",
    "WorkerLostError",
    "path",
    "solve",
]
