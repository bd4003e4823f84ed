"""The dense inverse Hessian of `method="bfgs"`, which finds its own scale and refuses few pairs."""

import math

from fastopt.quasi_newton.packed import PackedInverse
from fastopt.quasi_newton.status import UpdateStatus
from fastopt_kernels.arrays import Array, ieee_silently
from fastopt_kernels.interface.bfgs import PRECISION


class SelfScalingInverse(PackedInverse):
    """Starts from (s·y / y·y) I for its first pair, and softens a pair that is too extreme.

    Skipping that pair would leave H wrong in the very direction where it is most wrong. A softened
    one can make steps far too long, though, so this suits only a method with a line search.
    """

    def _offer(
        self, gamma: float, Hy: Array, s: Array, y: Array, grad: Array | None
    ) -> UpdateStatus:
        status = super()._offer(gamma, Hy, s, y, grad)
        for strength in (2.0, 8.0):
            if status is UpdateStatus.ILL_CONDITIONED:
                soft_s, soft_y = self._softened(s, y, strength)
                status = super()._offer(gamma, self._pass(soft_y[None])[0], soft_s, soft_y, grad)
        return status

    @ieee_silently
    def _softened(self, s: Array, y: Array, strength: float) -> tuple[Array, Array]:
        """With D the diagonal of H, add a little D y to s, and a little D⁻¹ s to y.

        The first limits how far H shrinks and the second how far it grows. At a strength of 1,
        each would just reach its limit in `interface/bfgs.py`.
        """
        precision, D = PRECISION[self.dtype], self.triangle.diagonal
        share = strength * precision.margin * precision.eps
        return s + share * D * y, y + 2 * math.sqrt(len(D)) * share * s / D
