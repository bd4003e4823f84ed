"""The `hess_inv` of an L-BFGS result, with the members of SciPy's `LbfgsInvHessProduct`."""

import numpy as np
from scipy.sparse.linalg import LinearOperator

from fastopt.quasi_newton.lbfgs import LBFGS
from fastopt.quasi_newton.limited import LimitedInverse
from fastopt_kernels.arrays import Array


class PairsOperator(LinearOperator):  # type: ignore[misc]
    """The inverse Hessian that a finished run has learnt. It takes over that run's pairs.

    Each pair in `sk` and `yk` is a step and its change in the gradient, both times one power of
    two, which leaves the matrix as it is.
    """

    def __init__(self, inverse: LimitedInverse) -> None:
        super().__init__(inverse.dtype, (inverse.n, inverse.n))
        self._inverse, self._operator = inverse, LBFGS._wrapping(inverse)

    @property
    def n_corrs(self) -> int:
        return self._inverse.count

    @property
    def sk(self) -> Array:
        """The steps, one in each row, oldest first."""
        return self._pairs()[0::2]

    @property
    def yk(self) -> Array:
        """The changes in the gradient, likewise."""
        return self._pairs()[1::2]

    @property
    def rho(self) -> Array:
        """1 / s·y for each pair."""
        return 1 / np.vecdot(self.sk, self.yk)

    def todense(self) -> Array:
        return self._operator.todense()

    def _matvec(self, v: Array) -> Array:
        return self._operator @ v

    _matmat = _matvec

    def _adjoint(self) -> LinearOperator:
        return self

    def _pairs(self) -> Array:
        inverse, used = self._inverse, slice(2 * self._inverse.count)
        rows = inverse.ring.rows[used]
        if inverse.is_narrow:
            rows = rows * inverse.ring.scales[used, None]
        return np.roll(rows, -2 * inverse.next_slot, axis=0)
