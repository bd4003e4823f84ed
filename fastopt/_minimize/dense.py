"""The dense inverse Hessian of `method="bfgs"`, which finds its own scale and refuses few pairs."""

import math

from fastopt._state.fields import SavedFields
from fastopt.quasi_newton.dense import DenseInverse
from fastopt.quasi_newton.status import UpdateStatus
from fastopt_kernels.arrays import LARGEST, Array, ieee_silently, namespace, to_host
from fastopt_kernels.interface.bfgs import PRECISION


class SelfScalingInverse(DenseInverse):
    """Starts from (s·y / y·y) I for its first pair, and softens a pair that is too extreme.

    Skipping that pair would leave H wrong in the very direction where it is most wrong. A softened
    one can make steps far too long, though, so this suits only a method with a line search.
    """

    is_empty = True

    def clear(self) -> None:
        self.matrix[...] = 0
        self.is_empty = True

    def update_and_apply(self, s: Array, y: Array, v: Array, out: Array) -> None:
        """Offer a pair, and then write H v to `out`, which may be s or y."""
        if self.is_empty:
            self._start_from(s, y)
        status = self.update(s, y)
        for strength in (2.0, 8.0):
            if status is UpdateStatus.ILL_CONDITIONED:
                status = self.update(*self._softened(s, y, strength))
        self.is_empty &= not status
        self.apply(v, out)

    def load(self, saved: SavedFields, key: str) -> None:
        super().load(saved, key)
        self.is_empty = False

    @ieee_silently
    def _start_from(self, s: Array, y: Array) -> None:
        wide = y.astype("float64")
        sy, yy = to_host(namespace(y).stack([(wide * s).sum(), (wide * wide).sum()])).tolist()
        gamma = sy / yy if yy else math.inf
        fits = 0 < gamma <= LARGEST[self.matrix.dtype]
        self.matrix.reshape(-1)[:: len(self.matrix) + 1] = gamma if fits else 1.0

    @ieee_silently
    def _softened(self, s: Array, y: Array, strength: float) -> tuple[Array, Array]:
        """With D the diagonal of H, add a little D y to s, and a little D⁻¹ s to y.

        The first limits how far H shrinks and the second how far it grows. At a strength of 1,
        each would just reach its limit in `interface/bfgs.py`.
        """
        precision, D = PRECISION[self.matrix.dtype], self.matrix.diagonal()
        share = strength * precision.margin * precision.eps
        return s + share * D * y, y + 2 * math.sqrt(len(D)) * share * s / D
