"""The reference problems, with optima from CVXPY and Clarabel, and objectives written plainly."""

import copy
import json
from pathlib import Path

import numpy as np

from fastopt import primal_dual
from fastopt._intake import Call
from fastopt.primal_dual.context import Context, Subset
from fastopt.primal_dual.intake import design_for
from fastopt.primal_dual.losses import LOSSES
from fastopt.primal_dual.methods.problem import SaddleProblem
from fastopt.primal_dual.operators import SparseMatrix

_FILE = Path(__file__).parents[1] / "data" / "primal_dual.json"


class Reference:
    method = "auto"

    def __init__(self, fields):
        vars(self).update(fields)
        self.kind = fields["penalty"]
        self.A, self.b, self.x = np.array(self.A), np.array(self.b), np.array(self.x)
        self.penalty = self.penalty_at(self.lam)

    def penalty_at(self, lam):
        if self.kind == "l1":
            return primal_dual.L1(lam)
        if self.kind == "graph_fused":
            return primal_dual.GraphFusedLasso(lam, self.edges, l1_weight=self.l1_ratio)
        if self.kind == "latent_group":
            return primal_dual.LatentGroupLasso(lam, self.groups)
        return primal_dual.GroupLasso(lam, self.groups)

    def by(self, method):
        """The same problem, with another method as its default."""
        other = copy.copy(self)
        other.method = method
        return other

    def solve(self, A=None, b=None, **keywords):
        A, b = self.A if A is None else A, self.b if b is None else b
        keywords = {"loss": self.loss, "method": self.method, **keywords}
        return primal_dual.solve(A, b, self.penalty, **keywords)

    def gap(self, state):
        """The relative gap of a result or a state, without fastopt's help."""
        x, z = state.x, self.A @ state.x
        if self.loss == "quadratic":
            loss = 0.5 * np.sum((z - self.b) ** 2)
        else:
            loss = np.logaddexp(0, -self.b * z).sum()
        if self.kind == "l1":
            penalty = abs(x).sum()
        elif self.kind == "graph_fused":
            i, j = np.transpose(self.edges)
            penalty = abs(x[i] - x[j]).sum() + self.l1_ratio * abs(x).sum()
        else:
            blocks = [x[group] for group in self.groups]
            if self.kind == "latent_group":
                blocks = np.split(state.latent, np.cumsum([len(b) for b in blocks])[:-1])
            penalty = sum(np.sqrt(block.size * (block @ block)) for block in blocks)
        return (loss + self.lam * penalty) / self.objective - 1


REFERENCES = [Reference(fields) for fields in json.loads(_FILE.read_text())["problems"]]
LASSO, OVERLAP, LATENT, FUSED, LOGISTIC = REFERENCES
NAMES = [reference.name for reference in REFERENCES]


def context_for(backend=None):
    with Call(A=np.empty(0) if backend is None else backend.xp.empty(0)) as call:
        return Context.of(call)


def problem_of(reference, A=None):
    """What the driver would be given, for tests below `solve`."""
    context, columns = context_for(), Subset.whole(reference.p)
    structure = reference.penalty._structure(reference.p).at(reference.lam)
    coupling = None
    if structure.matrix is not None:
        coupling = SparseMatrix(context, structure.matrix, Subset.whole(structure.rows), columns)
    design = design_for(context, reference.A if A is None else A, columns)
    return SaddleProblem(design, LOSSES[reference.loss](reference.b), coupling, structure)
