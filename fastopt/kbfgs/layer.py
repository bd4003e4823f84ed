"""The arithmetic of K-BFGS for one dense layer, in the order in which a step calls for it."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fastopt._intake import Call
from fastopt.kbfgs.passes import LayerPass
from fastopt.kbfgs.settings import FixedSettings, Rates
from fastopt.kbfgs.state import LayerState, UpdateCounts
from fastopt.kbfgs.weights import LayerWeights
from fastopt.kbfgs.workspace import Workspace
from fastopt.quasi_newton.buffers import OwnsBuffers
from fastopt.quasi_newton.damping import damp_pair
from fastopt.quasi_newton.dense import DenseInverse
from fastopt_kernels.arrays import Array, ieee_silently, namespace, to_host
from fastopt_kernels.interface.damping import DAMPING
from fastopt_kernels.interface.kbfgs import blend

_AVERAGING = 0.9  # The share of itself that each moving average keeps at a step.
_POWELL_MU = 0.2
_TINY = float(np.finfo("float64").tiny)


class Layer(OwnsBuffers):
    """A layer's state, and the spare buffers that let a step be abandoned.

    A step builds the next M and A beside the current ones, and keeps a copy of the weights in
    `backups`. Only `finish_warm_start` and `finish_step` change `state`.

    Attributes:
        inputs: The columns of the weight, or 0 if only the bias is trained.
        columns: Those, and one for a separate bias.
    """

    def __init__(
        self, weights: LayerWeights, blocks: list[Array], settings: FixedSettings, call: Call
    ) -> None:
        self.weights, self._full_batch, self._device = weights, settings.full_batch, call.device
        self.outputs, self.columns = len(blocks[0]), sum(block.shape[1] for block in blocks)
        self.inputs = self.columns - (weights.bias is not None)
        self.state = LayerState(call.xp, self.outputs, self.columns, settings)
        self._next_M, self._next_A = (call.xp.empty_like(it) for it in (self.state.M, self.state.A))
        self.backups = [call.xp.empty(block.shape, block.dtype) for block in blocks]

    def view_weights(self, call: Call) -> list[Array]:
        """The weights' blocks as they are now. They last until the caller's code next runs."""
        blocks = self.weights.view(call)
        if call.device != self._device or _forms(blocks) != _forms(self.backups):
            raise ValueError(
                f"{self.weights.name} has changed its device, dtype or shape since the optimizer "
                "was made; make the optimizer afterwards"
            )
        return blocks

    def new_pass(self, work: Workspace) -> LayerPass:
        return LayerPass(self.weights.name, self.outputs, self.columns, work)

    def accumulate_inputs(self, h: Array, seen: LayerPass, work: Workspace) -> None:
        """In a warm start, make the next A the mean of hᵀh over all rows that `seen` has had."""
        earlier = seen.rows - len(h)
        if not earlier:
            self._next_A[...] = 0
        self._blend_inputs(self._next_A, earlier / seen.rows, h, seen, work)

    def finish_warm_start(self) -> None:
        self.state.A, self._next_A = self._next_A, self.state.A
        self.state.warm = True

    def average_inputs(self, h: Array, seen: LayerPass, work: Workspace) -> None:
        """A ← 0.9 A + 0.1 hᵀh / B. The first step keeps a warm start's A, or takes its batch's."""
        state = self.state
        if state.counts.steps or self._full_batch:
            self._blend_inputs(state.A, _AVERAGING, h, seen, work)
        elif state.warm:
            self._next_A[...] = state.A
        else:
            self._blend_inputs(state.A, 0.0, h, seen, work)

    @ieee_silently
    def average_gradients(
        self, blocks: list[Array], seen: LayerPass, work: Workspace, weight_decay: float
    ) -> None:
        """M ← 0.9 M + 0.1 (gradient + weight_decay · W)."""
        gradients, scales = seen.gradients, [1.0] * len(blocks)
        if seen.factors is not None:
            h, delta = seen.factors
            summed = work.blas.matmul(delta.T, h, work.scratch(0, self.outputs, self.inputs))
            gradients = [summed, seen.delta.astype(work.dtype)[:, None]][: len(blocks)]
            scales[0] = 1 / seen.rows
        gain, offset = 1 - _AVERAGING, 0
        for block, gradient, scale in zip(blocks, gradients, scales, strict=True):
            c = blend(
                work.dtype, keep=_AVERAGING, gain=gain * scale, extra_gain=gain * weight_decay
            )
            work.kernels(block).average_gradient(
                self._next_M, self.state.M, offset, gradient, block, c, seen.fault("gradient")
            )
            offset += block.shape[1]
        seen.gradients, seen.factors = [], None

    @ieee_silently
    def descend(self, blocks: list[Array], seen: LayerPass, work: Workspace, rates: Rates) -> None:
        """W ← W − lr · H_g M H_a."""
        state = self.state
        if not state.counts.steps and isinstance(state.H_a, DenseInverse):
            # Before a layer's first step nothing reads H_a, so this needs no undoing.
            inverse = _damped_inverse(to_host(self._next_A), math.sqrt(rates.damping))
            state.H_a.matrix[...] = work.xp.asarray(inverse)
        half, direction = (work.scratch(which, self.outputs, self.columns) for which in (0, 1))
        state.H_g.apply_to_matrix(self._next_M, half, work.blas.matmul)
        state.H_a.apply_to_matrix(half.T, direction.T, work.blas.matmul)
        lr, offset = work.dtype.type(rates.lr), 0
        for block in blocks:
            work.kernels(block).descend(block, direction, offset, lr, seen.fault("step"))
            offset += block.shape[1]

    @ieee_silently
    def finish_step(
        self, before: LayerPass, after: LayerPass, work: Workspace, damping: float
    ) -> None:
        """Adopt the next M and A, and offer each factor its pair."""
        state, dtype, shift = self.state, work.dtype, math.sqrt(damping)
        state.M, self._next_M = self._next_M, state.M
        state.A, self._next_A = self._next_A, state.A

        keep = 0.0 if self._full_batch else _AVERAGING
        state.s_bar = _averaged(state.s_bar, before.a - after.a, keep)
        state.y_bar = _averaged(state.y_bar, before.delta - after.delta, keep)
        s, y = state.s_bar.astype(dtype), state.y_bar.astype(dtype)
        state.H_g.apply(y, Hy := work.xp.empty_like(y))
        pair = damp_pair(DAMPING.on(work.backend), s, y, Hy, _POWELL_MU, shift)
        output_updated = state.H_g.update(pair.s, pair.y, before.delta.astype(dtype))

        # This pair is exact, y = (A + √λ I) s, so it needs no damping.
        h, s = before.h.astype(dtype), work.xp.empty(self.columns, dtype)
        state.H_a.apply_to_matrix(h[:, None], s[:, None], work.blas.matmul)
        y = work.blas.matmul(state.A, s) + shift * s
        input_updated = state.H_a.update(s, y, h if isinstance(state.H_a, DenseInverse) else None)

        counts = state.counts
        state.counts = UpdateCounts(
            steps=counts.steps + 1,
            output_skipped=counts.output_skipped + (not output_updated),
            input_skipped=counts.input_skipped + (not input_updated),
            powell_damped=counts.powell_damped + bool(pair.theta_s < 1),
            modified_damped=counts.modified_damped + bool(pair.theta_y < 1),
        )

    def _blend_inputs(
        self, old: Array, keep: float, h: Array, seen: LayerPass, work: Workspace
    ) -> None:
        gram = work.scratch(0, self.inputs, self.inputs)
        work.blas.gram(h, gram)
        c = blend(work.dtype, keep=keep, gain=(1 - keep) / len(h), extra_gain=1 - keep)
        fault = seen.fault("input's second moment")
        work.kernels(gram).average_inputs(self._next_A, old, gram, seen.h, c, fault)


def _forms(blocks: Sequence[Array]) -> list[tuple[object, object]]:
    return [(block.shape, block.dtype) for block in blocks]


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
