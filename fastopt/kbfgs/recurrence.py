"""The K-BFGS recurrence for one layer, in the order in which a step calls for it.

Only the `finish` methods change a layer's state.
"""

import math

import numpy as np

from fastopt._intake import Call
from fastopt.kbfgs.layer import Layer
from fastopt.kbfgs.passes import LayerPass
from fastopt.kbfgs.settings import Rates
from fastopt.kbfgs.state import UpdateCounts
from fastopt.kbfgs.workspace import Workspace
from fastopt.quasi_newton.damping import damp_pair
from fastopt.quasi_newton.dense import DenseInverse
from fastopt_kernels.arrays import Array, ieee_silently, namespace, to_host
from fastopt_kernels.interface.damping import DAMPING
from fastopt_kernels.interface.kbfgs import blend

_AVERAGING = 0.9  # The share of itself that each moving average keeps at a step.
_POWELL_MU = 0.2
_TINY = float(np.finfo("float64").tiny)


class WarmStartPass(LayerPass):
    """Makes A the mean of hᵀh over the rows of any number of batches."""

    NEEDS_INPUTS = True

    def add_inputs(self, h: Array) -> None:
        earlier = self.rows
        super().add_inputs(h)
        if not earlier:
            self.layer.next_A[...] = 0
        _average_inputs(self, h, self.layer.next_A, keep=earlier / self.rows)

    def finish(self) -> None:
        layer, state = self.layer, self.layer.state
        state.A, layer.next_A, state.warm = layer.next_A, state.A, True


class FirstPass(LayerPass):
    """A step's first pass, which builds the next A and M, and then moves the weights."""

    NEEDS_INPUTS = True

    def __init__(self, layer: Layer, work: Workspace, rates: Rates) -> None:
        super().__init__(layer, work)
        self._rates, self._shift = rates, math.sqrt(rates.damping)
        self._blocks: list[Array] = []

    def add_inputs(self, h: Array) -> None:
        """A ← 0.9 A + 0.1 hᵀh / B. The first step keeps a warm start's A, or takes its batch's."""
        super().add_inputs(h)
        state = self.layer.state
        if state.counts.steps or self.layer.full_batch:
            _average_inputs(self, h, state.A, keep=_AVERAGING)
        elif state.warm:
            self.layer.next_A[...] = state.A
        else:
            _average_inputs(self, h, state.A, keep=0.0)

    @ieee_silently
    def derive_gradients(self, call: Call, h: Array, delta: Array) -> None:
        layer, work = self.layer, self.work
        summed = work.scratch(0, layer.outputs, layer.inputs)[:, : layer.inputs]
        work.matmul(delta.T, h, summed)
        of_bias = [self.delta.astype(work.dtype)[:, None]] if layer.weights.has_bias else []
        self.add_gradients(call, [summed, *of_bias], scale=1 / self.rows)

    def add_gradients(self, call: Call, gradients: list[Array], scale: float = 1.0) -> None:
        """M ← 0.9 M + 0.1 (gradient + weight_decay · W). `scale` multiplies the first gradient."""
        layer, work, gain, offset = self.layer, self.work, 1 - _AVERAGING, 0
        self.has_gradient, self._blocks = True, layer.view_weights(call)
        decay = gain * self._rates.weight_decay
        for block, gradient, backup in zip(self._blocks, gradients, layer.backups, strict=True):
            c = blend(work.dtype, keep=_AVERAGING, gain=gain * scale, extra_gain=decay)
            work.kernels(block).average_gradient(
                layer.next_M, layer.state.M, offset, gradient, block, c, self.fault("gradient")
            )
            backup[...] = block
            offset, scale = offset + block.shape[1], 1.0

    @ieee_silently
    def descend(self) -> None:
        """W ← W − lr · H_g M H_a."""
        layer, state, work = self.layer, self.layer.state, self.work
        if not state.counts.steps and isinstance(state.H_a, DenseInverse):
            # Before a layer's first step nothing reads H_a, so this needs no undoing.
            inverse = _damped_inverse(to_host(layer.next_A), self._shift)
            state.H_a.matrix[...] = work.xp.asarray(inverse)
        half, direction = (work.scratch(which, layer.outputs, layer.columns) for which in (0, 1))
        half = half[:, : layer.columns]
        state.H_g.apply_to_matrix(layer.next_M, half, work.matmul)
        state.H_a.apply_to_matrix(half.T, direction[:, : layer.columns].T, work.matmul)
        lr, offset = work.dtype.type(self._rates.lr), 0
        for block in self._blocks:
            work.kernels(block).descend(block, direction, offset, lr, self.fault("step"))
            offset += block.shape[1]

    @ieee_silently
    def finish(self, second: LayerPass) -> None:
        """Adopt the next M and A, and offer each factor its pair."""
        layer, state, work, dtype = self.layer, self.layer.state, self.work, self.work.dtype
        state.M, layer.next_M = layer.next_M, state.M
        state.A, layer.next_A = layer.next_A, state.A

        keep = 0.0 if layer.full_batch else _AVERAGING
        state.s_bar = _averaged(state.s_bar, self.a - second.a, keep)
        state.y_bar = _averaged(state.y_bar, self.delta - second.delta, keep)
        s, y = state.s_bar.astype(dtype), state.y_bar.astype(dtype)
        state.H_g.apply(y, Hy := work.xp.empty_like(y))
        pair = damp_pair(DAMPING.on(work.backend), s, y, Hy, _POWELL_MU, self._shift)
        output_updated = state.H_g.update(pair.s, pair.y, self.delta.astype(dtype))

        # This pair is exact, y = (A + √λ I) s, so it needs no damping.
        h, s = self.h.astype(dtype), work.xp.empty(layer.columns, dtype)
        state.H_a.apply_to_matrix(h[:, None], s[:, None], work.matmul)
        y = work.matmul(state.A, s[:, None])[:, 0] + self._shift * s
        input_updated = state.H_a.update(s, y, h if isinstance(state.H_a, DenseInverse) else None)

        counts = state.counts
        state.counts = UpdateCounts(
            steps=counts.steps + 1,
            output_skipped=counts.output_skipped + (not output_updated),
            input_skipped=counts.input_skipped + (not input_updated),
            powell_damped=counts.powell_damped + bool(pair.theta_s < 1),
            modified_damped=counts.modified_damped + bool(pair.theta_y < 1),
        )


def _average_inputs(seen: LayerPass, h: Array, A: Array, keep: float) -> None:
    """The next A is keep · A + (1 − keep) hᵀh / B, with h's means as a bias's row and column."""
    work, fault = seen.work, seen.fault("input's second moment")
    gram = work.gram(h)
    c = blend(work.dtype, keep=keep, gain=(1 - keep) / len(h), extra_gain=1 - keep)
    work.kernels(gram).average_inputs(seen.layer.next_A, A, gram, seen.h, c, fault)


def _averaged(average: Array, value: Array, keep: float) -> Array:
    average = keep * average + (1 - keep) * value
    return namespace(average).where(abs(average) < _TINY, 0, average)


def _damped_inverse(A: Array, shift: float) -> Array:
    """(A + shift · I)⁻¹, exactly symmetric, and positive definite after rounding to A's dtype."""
    shifted = A.astype("float64")
    diagonal = np.diag_indices_from(shifted)
    shifted[diagonal] += shift
    if _is_positive_definite(shifted):
        inverse = np.linalg.inv(shifted)
    else:  # With large inputs, A's rounding errors can outweigh the shift.
        values, vectors = np.linalg.eigh(shifted)
        inverse = vectors / np.maximum(abs(values), shift) @ vectors.T
    rounded = ((inverse + inverse.T) / 2).astype(A.dtype)
    lift = 2 * np.finfo(A.dtype).eps
    while lift < 1 and not _is_positive_definite(rounded):
        rounded[diagonal] *= 1 + lift
        lift *= 4
    return rounded


def _is_positive_definite(matrix: Array) -> bool:
    try:
        np.linalg.cholesky(matrix.astype("float64", copy=False))
    except np.linalg.LinAlgError:
        return False
    return True
